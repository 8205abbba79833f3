// The chats' table in IndexedDB, which has room for images.
const PATIENCE_MS = 20_000;
let opening;

function open() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("quantkit", 1);
    request.onupgradeneeded = () => request.result.createObjectStore("chats", { keyPath: "id" });
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
    setTimeout(() => reject(new Error("The database did not open.")), PATIENCE_MS);
  });
}

/** Runs `work` on the table as one transaction, and gives its result once that is committed. */
export async function transact(mode, work) {
  try {
    const transaction = (await (opening ??= open())).transaction("chats", mode);
    const committed = new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new Error("The transaction was aborted."));
    });
    return (await Promise.all([work(transaction.objectStore("chats")), committed]))[0];
  } catch (error) {
    opening = null; // clearing the site's data closes the connection
    throw error;
  }
}

export const resultOf = (request) =>
  new Promise((resolve, reject) => {
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
