// Writes numbers, times and the server's terms for a reader.
"use strict";

const SIZE_UNITS = ["B", "KiB", "MiB", "GiB", "TiB"];
const VISIBLE_WHITESPACE = { "\n": "↵", "\r": "␍", "\t": "⇥" };

const CAUSES = {
  first_seen: { label: "new", meaning: "The cache had not seen this text before." },
  diverged: { label: "changed", meaning: "The prompt differs from a cached one, and all after the difference misses." },
  evicted: { label: "evicted", meaning: "This text had been cached, and was pushed out to make room." },
  expired: { label: "expired", meaning: "This text had been cached, and went unused for too long." },
  no_snapshot: { label: "no snapshot", meaning: "The model resumes only at a checkpoint, and had none at this place." },
  other_adapters: { label: "other adapters", meaning: "This text was cached with other LoRA adapters or scales." },
  not_written: { label: "after the last breakpoint", meaning: "The request asked that this text not be cached." },
  recomputed: { label: "computed again", meaning: "This text was cached, but the engine computed it again." },
};

const describeCause = (cause) => CAUSES[cause] ?? { label: cause, meaning: "" };
const formatCount = (count) => count.toLocaleString("en");
const formatCountOf = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
const formatPercent = (share) => `${(100 * share).toFixed(1)}%`;
const formatMilliseconds = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(1)} ms`);

function formatSize(bytes) {
  const power = Math.min(Math.floor(Math.log2(bytes || 1) / 10), SIZE_UNITS.length - 1);
  const amount = Number((bytes / 1024 ** power).toFixed(1));
  return `${amount} ${SIZE_UNITS[power]}`;
}

// Writes the time of day, with the date unless it is today.
function formatMoment(date) {
  const isToday = date.toDateString() === new Date().toDateString();
  return isToday ? date.toLocaleTimeString() : date.toLocaleString();
}

// The server's `hit_rate` is 0 while no token is known to have hit or missed, and that is no rate.
function formatHitRate(traffic) {
  return traffic.prompt_tokens > traffic.unknown.prompt_tokens ? formatPercent(traffic.hit_rate) : "unknown";
}

// Gives a shape to characters that have none, since one of them may be all that differs between two prompts.
function withVisibleCharacters(text) {
  const spell = (character) => `\\u{${character.codePointAt(0).toString(16)}}`;
  return text.replace(/(?! )[\p{Cc}\p{Cf}\p{Z}]/gu, (character) => VISIBLE_WHITESPACE[character] ?? spell(character));
}
