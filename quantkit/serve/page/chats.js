// The conversations. The page shows those in memory, so it works the same when storage fails.
import { resultOf, transact } from "./database.js";
import * as local from "./local.js";
import { noteSaving } from "./notices.js";

export const chats = new Map();
/** For each chat whose reply this tab is receiving: `{ controller, heardAt, ... }`. */
export const running = new Map();
/** "change" is for anything, and "progress" for more of a reply. */
export const events = new EventTarget();
export const changed = (type = "change") => events.dispatchEvent(new Event(type));
export let current;

const otherTabs = new BroadcastChannel("quantkit");
const unsaved = new Map(); // the number of each chat's latest save, until that has succeeded
const deleted = new WeakSet();
let saves = 0;
let queue = Promise.resolve();
const inTurn = (work) => (queue = queue.then(work, work));

// randomUUID is missing over plain HTTP, as on a phone in the same network.
export const newId = () => Date.now().toString(36) + "-" + crypto.getRandomValues(new Uint32Array(1))[0].toString(36);
const blank = (id) => ({ id, revision: 0, updated: 0, messages: [], attached: [], trims: false });
export const draftKey = (chat) => `draft:${chat.id}`;
export const editKey = (chat) => `edit:${chat.id}`;

export function chatOf(id) {
  if (!chats.has(id)) chats.set(id, blank(id));
  return chats.get(id);
}

export function select(id) {
  current = chatOf(id);
  changed();
}

export function save(chat) {
  if (deleted.has(chat)) return;
  unsaved.set(chat, ++saves);
  changed();
  inTurn(() => store(chat));
}

async function store(chat) {
  const number = unsaved.get(chat);
  if (!number) return;
  try {
    chat.revision = await transact("readwrite", async (table) => {
      const stored = await resultOf(table.get(chat.id));
      if (stored && stored.revision !== chat.revision) fork(chat, stored);
      table.put({ ...chat, revision: chat.revision + 1 });
      return chat.revision + 1;
    });
    if (unsaved.get(chat) === number) unsaved.delete(chat);
    noteSaving(chat);
    local.flush();
    otherTabs.postMessage(chat.id);
  } catch (error) {
    noteSaving(chat, error);
  }
}

/** Another tab has changed the chat too. Both versions stay, ours under a new id. */
function fork(chat, theirs) {
  chats.set(theirs.id, theirs);
  chats.set((chat.id = newId()), chat);
  for (const key of [draftKey, editKey]) local.write(key(chat), local.read(key(theirs)));
  changed();
}

export function remove(chat) {
  deleted.add(chat);
  running.get(chat)?.controller.abort();
  for (const key of [draftKey, editKey]) local.write(key(chat), "");
  unsaved.delete(chat);
  chats.delete(chat.id);
  changed();
  inTurn(async () => {
    try {
      await transact("readwrite", (table) => table.delete(chat.id));
      noteSaving(chat);
      otherTabs.postMessage(chat.id);
    } catch (error) {
      noteSaving(chat, chat.revision ? error : null);
    }
    local.flush(); // there may be room now
    for (const other of [...unsaved.keys()]) await store(other);
  });
}

/** Takes over what is stored, of one chat or of all, unless this tab has something newer. */
export function load(only) {
  return inTurn(async () => {
    try {
      const found = await transact("readonly", (table) => resultOf(table.getAll(only)));
      const stored = new Map(found.map((chat) => [chat.id, chat]));
      for (const id of new Set(only ? [only] : [...stored.keys(), ...chats.keys()])) {
        const [chat, theirs] = [chatOf(id), stored.get(id) ?? blank(id)];
        if (chat.revision !== theirs.revision && !unsaved.has(chat) && !running.has(chat)) Object.assign(chat, theirs);
      }
      noteSaving("loading");
    } catch (error) {
      noteSaving("loading", error);
    }
    if (current) changed();
  });
}

otherTabs.onmessage = ({ data }) => load(data);
