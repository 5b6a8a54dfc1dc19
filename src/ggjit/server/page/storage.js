// Keeps chats in IndexedDB, each as a set of named records. A write touches one record and is told to the other tabs,
// so that no tab overwrites what it has not seen. Memory holds what is in use, and whatever the browser would not save.

import { dismiss, notify } from "./notices.js";

const held = new Map(); // chat id → { name: value }
const unsaved = new Map(); // the writes that failed
const listeners = [];
const otherTabs = new BroadcastChannel("ggjit");

const database = new Promise((resolve, reject) => {
  const request = indexedDB.open("ggjit", 1);
  request.onupgradeneeded = () => {
    request.result.createObjectStore("records", { keyPath: ["chat", "name"] }).createIndex("name", "name");
  };
  request.onsuccess = () => resolve(request.result);
  request.onerror = () => reject(request.error);
});

async function transact(mode, makeRequest) {
  const transaction = (await database).transaction("records", mode);
  const request = makeRequest(transaction.objectStore("records"));
  transaction.commit(); // now, since the page may be about to close
  return new Promise((resolve, reject) => {
    transaction.oncomplete = () => resolve(request.result);
    transaction.onabort = () => reject(transaction.error);
  });
}

function report(error) {
  const text =
    error?.name === "QuotaExceededError"
      ? "The browser's storage is full, so your latest changes are not saved. Export or delete some chats."
      : "The browser does not let this page save chats. Export those that you want to keep.";
  notify("storage", text, { "Save again": saveAgain });
}

async function save({ chat, name }) {
  const [key, value] = [`${chat} ${name}`, records(chat)[name]];
  try {
    await transact("readwrite", (store) => (value ? store.put({ chat, name, value }) : store.delete([chat, name])));
    if (unsaved.delete(key) && !unsaved.size) dismiss("storage");
  } catch (error) {
    unsaved.set(key, { chat, name });
    report(error);
  }
}

const saveAgain = () => unsaved.forEach(save);

async function read(makeRequest) {
  for (const { chat, name, value } of (await transact("readonly", makeRequest).catch(report)) ?? []) {
    if (!(name in records(chat))) records(chat)[name] = value; // what memory holds is newer
  }
}

function apply({ chat, name, value }) {
  records(chat)[name] = value;
  for (const listener of listeners) listener();
}

export const onChange = (listener) => listeners.push(listener);
export const records = (chat) => held.get(chat) ?? held.set(chat, {}).get(chat);
export const loadChat = (chat) => read((store) => store.getAll(IDBKeyRange.bound([chat], [chat, []])));
export const loadSummaries = () => read((store) => store.index("name").getAll("summary"));

// The summaries of the chats, the latest first.
export function summaries() {
  const listed = [...held].filter(([, { summary }]) => summary).map(([id, { summary }]) => ({ id, ...summary }));
  return listed.sort((one, other) => other.updated - one.updated);
}

// An empty value deletes the record. Values are replaced, never changed in place.
export function put(chat, name, value) {
  apply({ chat, name, value });
  otherTabs.postMessage({ chat, name, value });
  return save({ chat, name });
}

// Deletes a chat, and returns a function that brings it back, but for what another tab has written to it since.
export async function remove(chat) {
  await loadChat(chat);
  const removed = Object.entries(records(chat)).filter(([, value]) => value);
  Promise.all(removed.map(([name]) => put(chat, name, null))).then(saveAgain);
  return () => removed.forEach(([name, value]) => put(chat, name, records(chat)[name] ?? value));
}

otherTabs.onmessage = ({ data }) => apply(data);
addEventListener("beforeunload", (event) => unsaved.size && event.preventDefault());
