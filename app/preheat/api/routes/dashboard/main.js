// Connects the page's controls, and keeps its figures fresh.
"use strict";

const REFRESH_MS = 3000;
const TYPING_PAUSE_MS = 700;
const COPIED_MS = 2000;
const EXPLAIN_TIMEOUT_MS = 60_000;

const refreshing = new LatestTask();
const lookingUp = new LatestTask();
const explaining = new LatestTask();
const costliestList = new MissList("costliest", costliestRow);
const recentList = new MissList("recent", recentRow);
let refreshTimer;
let refreshedAt = null; // the time of the figures on the page, if there are any

const keyIn = (id) => byId(id).value.trim();
const namespaceQuery = () => Object.fromEntries(new FormData(byId("namespace")));
const errorText = (message) => element("span", { class: "error" }, message);

// Refreshing

function refreshAfter(delayMs) {
  clearTimeout(refreshTimer);
  refreshTimer = setTimeout(() => document.hidden || refresh(), delayMs);
}

function refresh() {
  clearTimeout(refreshTimer);
  const key = keyIn("key");
  const fetchReports = (signal) =>
    Promise.all([
      callServer("stats", { key, signal }),
      callServer("misses", { key, signal, query: namespaceQuery() }).catch((error) => ({ error })),
    ]);
  refreshing.run(fetchReports, showReports, showRefreshFailure);
}

function showReports([stats, misses]) {
  refreshedAt = new Date();
  byId("figures").hidden = false;
  byId("figures").classList.remove("stale");
  showViewer(stats, keyIn("key") !== "");
  showFigures(stats);
  if (misses.error) {
    showWarnings([...stats.warnings, `The lists of misses are not up to date. ${misses.error.message}`]);
  } else {
    showWarnings(stats.warnings);
    costliestList.show(misses.costliest);
    recentList.show(misses.recent);
  }
  refreshAfter(REFRESH_MS);
}

// A key that is refused loses its figures, and is not sent again unasked. Any other failure only makes them old.
function showRefreshFailure(error) {
  if (error.status === 401) {
    if (refreshedAt) forgetViewer();
    show("status", describeRefusedKey(error));
    showWarnings([]);
    return;
  }
  byId("figures").classList.add("stale");
  showWarnings([refreshedAt ? `${error.message} These figures are from ${formatMoment(refreshedAt)}.` : error.message]);
  refreshAfter(REFRESH_MS);
}

// The server's own advice is for an API's client, for which the admin key is no choice.
function describeRefusedKey(error) {
  if (keyIn("key") === "") return "Enter a key to see the figures.";
  if (error instanceof MalformedKey) return errorText(error.message);
  return errorText("This key is unknown: it is neither the admin key nor a tenant's. Check it for typos and quotes.");
}

function showWarnings(warnings) {
  show("warnings", ...warnings.map((warning) => element("p", {}, warning)));
  document.title = warnings.length > 0 ? "⚠ preheat" : "preheat";
}

// Forgetting. What one key or namespace was shown must not stay under another, nor arrive later.

function forgetViewer() {
  forgetMisses();
  forgetExplanation();
  refreshedAt = null;
  byId("figures").hidden = true;
  for (const figure of document.querySelectorAll("[data-figure]")) figure.replaceChildren();
  show("status");
  showWarnings([]);
}

function forgetMisses() {
  refreshing.cancel();
  lookingUp.cancel();
  costliestList.clear();
  recentList.clear();
  show("lookup");
}

function forgetExplanation() {
  explaining.cancel();
  show("verdict");
  show("quotes");
}

// Asking

function lookUp() {
  const route = `misses/${encodeURIComponent(byId("request-id").value.trim())}`;
  show("lookup");
  lookingUp.run(
    (signal) => callServer(route, { key: keyIn("key"), signal, query: namespaceQuery() }),
    (miss) => show("lookup", openRecentRow(miss)),
    (error) => show("lookup", errorText(error.message)),
  );
}

function explain() {
  const key = keyIn("sender") || keyIn("key");
  const request = { key, query: { api: byId("api").value }, body: byId("request").value };
  forgetExplanation();
  show("verdict", "Explaining…");
  explaining.run(
    (signal) => callServer("explain", { ...request, signal, timeoutMs: EXPLAIN_TIMEOUT_MS }),
    showExplanation,
    (error) => {
      const hint = error.status === 401 ? " Put the key that sends this request in “Sent with key”." : "";
      show("verdict", errorText(error.message + hint));
    },
  );
}

async function copySuggestion(button) {
  button.textContent = (await copyText(button.previousElementSibling)) ? "Copied" : "Copy the selection";
  setTimeout(() => (button.textContent = "Copy"), COPIED_MS);
}

// Controls

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("key-form", refresh);
onSubmit("lookup-form", lookUp);
onSubmit("explain-form", explain);
byId("key").addEventListener("input", () => {
  forgetViewer();
  refreshAfter(TYPING_PAUSE_MS);
});
byId("namespace").addEventListener("input", () => {
  forgetMisses();
  refreshAfter(TYPING_PAUSE_MS);
});
byId("sender").addEventListener("input", forgetExplanation);
byId("request-id").addEventListener("input", () => {
  lookingUp.cancel();
  show("lookup");
});
document.addEventListener("click", ({ target }) => {
  if (target.matches("button.copy")) copySuggestion(target);
});
document.addEventListener("visibilitychange", () => refreshAfter(0));
refresh();
