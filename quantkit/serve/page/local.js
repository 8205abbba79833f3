// Drafts and settings. They are in localStorage, whose writes are done before any reload can begin.
import { noteSaving } from "./notices.js";

const PREFIX = "quantkit:";
const held = new Map(); // what is not stored yet

function orElse(fallback, get) {
  try {
    return get() ?? fallback;
  } catch {
    return fallback;
  }
}

export const read = (key) => held.get(key) ?? orElse("", () => localStorage.getItem(PREFIX + key));

/** For this tab only, until `flush`. */
export const hold = (key, value) => held.set(key, value);

export function write(key, value) {
  try {
    if (value) localStorage.setItem(PREFIX + key, value);
    else localStorage.removeItem(PREFIX + key);
    held.delete(key);
    noteSaving(key);
  } catch (error) {
    hold(key, value);
    noteSaving(key, value ? error : null);
  }
}

export function flush() {
  for (const [key, value] of [...held]) write(key, value);
}

/** What follows `start` in the keys that have a value. */
export function keysAfter(start) {
  const stored = orElse([], () => Object.keys(localStorage)).filter((key) => key.startsWith(PREFIX));
  const keys = new Set([...stored.map((key) => key.slice(PREFIX.length)), ...held.keys()]);
  return [...keys].filter((key) => key.startsWith(start) && read(key)).map((key) => key.slice(start.length));
}
