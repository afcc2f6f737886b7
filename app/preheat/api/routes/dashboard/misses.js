// Shows the answers of /cache/misses and /cache/explain.
"use strict";

const FIRST_ROWS = 5;
const MORE_ROWS = 20;
const MIN_AGREEING_CHARACTERS = 6; // fewer than these may agree by chance, after a change

// Shows one of the two lists of misses, a few rows at first and more on request.
class MissList {
  #id;
  #makeRow;
  #misses = [];
  #limit = FIRST_ROWS;

  constructor(id, makeRow) {
    this.#id = id;
    this.#makeRow = makeRow;
    byId(`${id}-more`).addEventListener("click", () => {
      this.#limit += MORE_ROWS;
      this.show(this.#misses);
    });
  }

  show(misses) {
    this.#misses = misses;
    const rows = misses.slice(0, this.#limit).map(this.#makeRow);
    if (misses.length === 0) rows.push(element("p", { "data-key": "none", class: "soft" }, "None on record."));
    showRows(this.#id, rows);
    show(`${this.#id}-more`, `Show more (${formatCount(misses.length - this.#limit)})`);
    byId(`${this.#id}-more`).hidden = misses.length <= this.#limit;
  }

  clear() {
    this.#misses = [];
    show(this.#id);
    byId(`${this.#id}-more`).hidden = true;
  }
}

function costliestRow(group) {
  const key = JSON.stringify([group.tenant, group.model, group.reason, group.place]);
  const footnote = ["The latest was ", element("code", {}, group.request_id), "."];
  return missRow(key, group, formatCountOf(group.requests, "request"), footnote);
}

function recentRow(miss) {
  const length = miss.prompt_tokens === null ? "" : ` had ${formatCountOf(miss.prompt_tokens, "prompt token")}`;
  const footnote = ["The request ", element("code", {}, miss.request_id), `${length}.`];
  const key = JSON.stringify([miss.tenant, miss.request_id, miss.time]); // an upstream may repeat an id
  return missRow(key, miss, formatMoment(new Date(1000 * miss.time)), footnote);
}

function openRecentRow(miss) {
  const row = recentRow(miss);
  row.open = true;
  return row;
}

// Returns a row that sums up a miss, and opens to an account of it.
function missRow(key, miss, countOrTime, footnote) {
  const { label, meaning } = describeCause(miss.reason);
  // Where an upstream gives no counts, one miss has null and a sum of misses has 0.
  const cost = miss.lost_tokens ? formatCountOf(miss.lost_tokens, "token") : "unknown cost";
  const place = miss.place ? [" at ", element("code", {}, miss.place)] : [];
  const badge = miss.suggestion ? [" ", element("span", { class: "badge" }, "has a fix")] : [];
  const summary = element(
    "summary",
    {},
    element("span", { class: "cost" }, cost),
    element("span", {}, label, ...place, ...badge),
    element("span", { class: "origin" }, [miss.tenant, miss.model, countOrTime].join(" · ")),
  );
  const isWithheld = miss.reason === "diverged" && !miss.quote;
  const account = element(
    "div",
    { class: "account" },
    element("p", {}, miss.reason === "diverged" && miss.place ? describeDifference(miss) : meaning),
    miss.quote && quoteBlock(miss.quote),
    isWithheld && element("p", { class: "soft" }, "Its text is shown only for the key and the salt that sent it."),
    miss.advice && element("p", {}, miss.advice),
    miss.suggestion && suggestionBlock(miss.suggestion),
    element("p", { class: "footnote" }, ...footnote),
  );
  return element("details", { class: "miss", "data-key": key }, summary, account);
}

function describeDifference({ place, character }) {
  return `It differs from a cached prompt at ${place}${character === null ? "" : `, character ${character}`}.`;
}

// Quotes a prompt around its difference from the cached one, whose text the server may withhold.
// All that misses is marked, and within that, what has changed is strong.
function quoteBlock({ before, after, cached_after: cachedAfter = null }) {
  const line = (label, text, changedLength) => {
    const characters = [...text];
    const changed = withVisibleCharacters(characters.slice(0, changedLength).join(""));
    const rest = withVisibleCharacters(characters.slice(changedLength).join(""));
    const mark = element("mark", {}, changed && element("strong", {}, changed), rest);
    return [element("dt", {}, label), element("dd", {}, withVisibleCharacters(before), mark)];
  };
  if (cachedAfter === null) return element("dl", { class: "quote" }, ...line("sent", after, 0));
  const [sentLength, cachedLength] = changedLengths([...after], [...cachedAfter]);
  const lines = [...line("sent", after, sentLength), ...line("cached", cachedAfter, cachedLength)];
  return element("dl", { class: "quote" }, ...lines);
}

// Returns the fewest characters to skip in each of two excerpts, after which they agree for as far as both go.
function changedLengths(sent, cached) {
  for (let skipped = 1; skipped < sent.length + cached.length; skipped++) {
    for (let inSent = 0; inSent <= skipped; inSent++) {
      const inCached = skipped - inSent;
      const overlap = Math.min(sent.length - inSent, cached.length - inCached);
      if (overlap < MIN_AGREEING_CHARACTERS) continue;
      const rest = sent.slice(inSent, inSent + overlap);
      if (rest.every((character, index) => character === cached[inCached + index])) return [inSent, inCached];
    }
  }
  return [sent.length, cached.length];
}

function suggestionBlock(suggestion) {
  const button = element("button", { class: "copy", "aria-live": "polite" }, "Copy");
  return element("div", { class: "suggestion" }, element("code", {}, suggestion), button);
}

// Says whose cache was checked, how much of the request would hit there, and why it missed when it was last sent.
function showExplanation(explanation) {
  const { tenant, divergence, reason, last_sent: lastSent } = explanation;
  const unit = "prompt_tokens" in explanation ? "token" : "character";
  const cached = formatCount(explanation[`cached_${unit}s`]);
  const total = formatCountOf(explanation[`prompt_${unit}s`], unit);
  const tiers = Object.keys(explanation.tiers).join(", ");
  const why = divergence ? describeDifference(divergence) : reason && `The rest: ${describeCause(reason).label}.`;
  show(
    "verdict",
    "In the cache of the tenant ",
    element("strong", {}, tenant),
    `, ${cached} of ${total} would hit${tiers ? ` (${tiers})` : ""}. `,
    why,
  );
  const history = lastSent ? [element("h3", {}, "When it was last sent, it missed"), openRecentRow(lastSent)] : [];
  show("quotes", divergence && quoteBlock(divergence), ...history);
}
