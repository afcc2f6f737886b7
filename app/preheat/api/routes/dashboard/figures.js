// Shows the answer of /cache/stats.
"use strict";

const MAX_TENANT_ROWS = 20;
const CHART_WIDTH = 120; // as in the chart's viewBox, whose height of 100 makes a unit one percent
const MIN_CHART_BUCKETS = 30; // so that a new server's few bars are not stretched across the page

function showFigures(stats) {
  showHitRate(stats);
  showHistory(stats.history);
  showCauses(stats.lost_tokens);
  showFirstTokens(stats.first_token);
  showTiers(stats);
  showTenants(stats.tenants);
}

// Says whose figures these are. In open mode any key is a tenant, so a mistyped admin key is no error to the server.
function showViewer({ viewer, open_mode: isOpen, models }, hasKey) {
  const whose = element("strong", {}, viewer === null ? "All tenants" : `Only the tenant ${viewer}`);
  const modelNames = Object.entries(models).map(([name, model]) => `${name} (${model.kind})`);
  const why = hasKey ? "This is not the admin key, so it is a tenant of its own." : "Enter the admin key to see all.";
  show("status", whose, ` on ${modelNames.join(", ") || "no model"}.`, viewer !== null && isOpen && ` ${why}`);
}

function showHitRate(stats) {
  show("rate", formatHitRate(stats));
  const knownRequests = stats.requests - stats.unknown.requests;
  const knownTokens = formatCountOf(stats.prompt_tokens - stats.unknown.prompt_tokens, "prompt token");
  const known = `${formatCount(stats.cached_tokens)} of ${knownTokens} in ${formatCountOf(knownRequests, "request")}. `;
  const unknownRequests = formatCountOf(stats.unknown.requests, knownRequests ? "other request" : "request");
  show(
    "totals",
    stats.requests === 0 && "No request yet.",
    knownRequests > 0 && known,
    stats.unknown.requests > 0 && `For ${unknownRequests}, the model did not report what it had cached.`,
  );
}

// Draws each bucket's hit rate as a bar, with the newest at the right. A bucket of only misses gets a sliver.
function showHistory({ seconds, prompt_tokens: promptTokens, cached_tokens: cachedTokens }) {
  const columns = Math.max(promptTokens.length, MIN_CHART_BUCKETS);
  const columnWidth = CHART_WIDTH / columns;
  const firstColumn = columns - promptTokens.length;
  const gridLines = [0.5, 50, 99.5].map((y) => svgElement("line", { x1: 0, x2: CHART_WIDTH, y1: y, y2: y }));
  const bars = promptTokens.map((tokens, bucket) => {
    if (!tokens) return null;
    const cached = cachedTokens[bucket];
    const height = Math.max((100 * cached) / tokens, 2);
    const x = (firstColumn + bucket + 0.1) * columnWidth;
    const tooltip = svgElement("title", {}, `${formatCount(cached)} of ${formatCountOf(tokens, "token")}`);
    return svgElement("rect", { x, y: 100 - height, width: 0.8 * columnWidth, height }, tooltip);
  });
  show("history", ...gridLines, ...bars);
  show("since", `${Math.round((columns * seconds) / 60)} min ago`);
}

function showCauses(lostTokens) {
  const causes = Object.entries(lostTokens).filter(([, tokens]) => tokens);
  causes.sort(([, left], [, right]) => right - left);
  const mostTokens = Math.max(...Object.values(lostTokens));
  const rows = causes.map(([cause, tokens]) => {
    const { label, meaning } = describeCause(cause);
    return tableRow(element("span", { title: meaning }, label), bar(tokens / mostTokens, "cold"), formatCount(tokens));
  });
  showTable("causes", rows);
}

function showFirstTokens(timesByWarmth) {
  const measured = Object.entries(timesByWarmth).filter(([, times]) => times.requests);
  const slowestMs = Math.max(...measured.map(([, times]) => times.median_ms));
  const rows = measured.map(([warmth, { median_ms: ms, requests }]) => {
    const samples = element("span", { class: "soft" }, formatCountOf(requests, "request"));
    return tableRow(warmth, bar(ms / slowestMs, warmth), formatMilliseconds(ms), samples);
  });
  showTable("latency", rows);
}

function showTiers({ tiers, quota_bytes: quota }) {
  const rows = Object.entries(tiers).map(([name, tier]) => {
    const limit = limitOf(tier, quota);
    let usage = `${formatSize(tier.bytes)} of ${formatSize(limit)}${limit === quota ? " quota" : ""}`;
    if (tier.fault) usage = element("span", { class: "error" }, "down");
    else if (!tier.capacity_bytes) usage = element("span", { class: "soft" }, "off");
    return tableRow(name, bar(tier.bytes / limit), usage);
  });
  showTable("tiers", rows);
}

// Returns the most bytes that a tenant with this quota, which may be null, can hold in a tier.
function limitOf(tier, quota) {
  return Math.min(tier.capacity_bytes, quota ?? Infinity);
}

function showTenants(tenants) {
  const busiestFirst = Object.entries(tenants).sort(([, left], [, right]) => right.prompt_tokens - left.prompt_tokens);
  const rows = busiestFirst.slice(0, MAX_TENANT_ROWS).map(([name, tenant]) => tenantRow(name, tenant));
  if (rows.length > 0) {
    const headings = ["tenant", ...[...rows[0].cells].slice(1).map((cell) => cell.dataset.heading)];
    rows.unshift(element("tr", {}, ...headings.map((heading) => element("th", { scope: "col" }, heading))));
  }
  if (busiestFirst.length > MAX_TENANT_ROWS) {
    rows.push(noteRow(`These are the busiest ${MAX_TENANT_ROWS} of ${formatCount(busiestFirst.length)}.`));
  }
  showTable("tenants", rows);
}

// Each tier holds copies of the same pages, and a quota is for each tier, so what is held is that of the largest.
function tenantRow(name, tenant) {
  const quota = tenant.quota_bytes;
  const held = Math.max(...Object.values(tenant.tiers).map((tier) => tier.bytes));
  const cell = (heading, ...content) => element("td", { "data-heading": heading }, ...content);
  return element(
    "tr",
    {},
    element("td", {}, name),
    cell("requests", formatCount(tenant.requests)),
    cell("tokens", formatCount(tenant.prompt_tokens)),
    cell("hit rate", formatHitRate(tenant)),
    cell("held", formatSize(held), ...(quota === null ? [] : [` of ${formatSize(quota)}`, bar(held / quota)])),
  );
}

// Returns a horizontal bar, filled to a share from 0 to 1. A share of NaN, as from 0 / 0, leaves it empty.
function bar(share, colour = "warm") {
  const filled = element("div", {});
  filled.style.width = share > 0 ? `max(2px, ${formatPercent(Math.min(share, 1))})` : "0";
  return element("div", { class: `bar ${colour}` }, filled);
}

function tableRow(...cells) {
  return element("tr", {}, ...cells.map((cell) => element("td", {}, cell)));
}

function noteRow(text) {
  return element("tr", {}, element("td", { class: "soft", colspan: 5 }, text));
}

function showTable(id, rows) {
  show(id, ...(rows.length > 0 ? rows : [noteRow("Nothing yet.")]));
}
