// Calls the server, and turns each way in which that can fail into a sentence that names the cause.
"use strict";

// The page is at /cache or /cache/, perhaps under a proxy's prefix.
const CACHE_URL = location.origin + location.pathname.replace(/\/+$/, "");
const POLL_TIMEOUT_MS = 5000;

// Its message can be shown as it is. `status` is null unless preheat itself refused the call.
class CallFailed extends Error {
  constructor(message, status = null) {
    super(message);
    this.status = status;
  }
}

// A key that no header can carry counts as refused, although it is never sent.
class MalformedKey extends CallFailed {
  status = 401;
}

// Runs one task at a time. Starting another, or cancelling, hangs up on the last, whose answer is then never shown.
class LatestTask {
  #controller = new AbortController();

  cancel() {
    this.#controller.abort();
  }

  // `fetchResult` takes an abort signal. Either `onResult` or `onFailure` is then called, unless it was cancelled.
  async run(fetchResult, onResult, onFailure) {
    this.cancel();
    this.#controller = new AbortController();
    const { signal } = this.#controller;
    try {
      const result = await fetchResult(signal);
      if (!signal.aborted) onResult(result);
    } catch (error) {
      if (!signal.aborted) onFailure(error);
    }
  }
}

// Returns the JSON of a route under /cache, or throws a `CallFailed`. With a body, it is a POST.
async function callServer(route, { key, signal, query = {}, body, timeoutMs = POLL_TIMEOUT_MS }) {
  const url = new URL(`${CACHE_URL}/${route}`);
  url.search = new URLSearchParams(Object.entries(query).filter(([, value]) => value));
  const request = { method: body === undefined ? "GET" : "POST", headers: authorization(key), body, cache: "no-store" };
  const deadline = new AbortController();
  const timer = setTimeout(() => deadline.abort(), timeoutMs);
  let response, text;
  try {
    response = await fetch(url, { ...request, signal: AbortSignal.any([signal, deadline.signal]) });
    text = await response.text();
  } catch {
    if (deadline.signal.aborted) throw new CallFailed(`The server has not answered in ${timeoutMs / 1000} seconds.`);
    throw new CallFailed("The server cannot be reached.");
  } finally {
    clearTimeout(timer);
  }
  return readAnswer(response, text);
}

function authorization(key) {
  const [foreign] = key.match(/[^ -~]/u) ?? [];
  if (foreign) {
    const name = /[‘-‟«»]/.test(foreign) ? "a curly quote" : "a character";
    const problem = `The key holds ${name} (${withVisibleCharacters(foreign)}), which no key can.`;
    throw new MalformedKey(`${problem} Copy the key alone, without quotes.`);
  }
  return key ? { Authorization: `Bearer ${key}` } : {};
}

function readAnswer(response, text) {
  let answer = null;
  try {
    answer = JSON.parse(text);
  } catch {
    // This is reported below, along with JSON that is not preheat's.
  }
  const tenant = response.headers.get("x-preheat-tenant"); // an explanation says in this whose cache it checked
  if (response.ok && answer) return tenant ? { tenant: decodeURIComponent(tenant), ...answer } : answer;
  if (typeof answer?.error?.message === "string") throw new CallFailed(answer.error.message, response.status);
  const status = `${response.status} ${response.statusText}`.trim();
  const hint = response.status >= 500 ? "preheat may be down or restarting." : "It may want you to sign in again.";
  throw new CallFailed(`A proxy answered in preheat's place, with HTTP ${status}. ${hint}`);
}
