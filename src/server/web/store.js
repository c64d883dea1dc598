// Chats and settings, in the browser's storage. Each chat has a key of its own, so two tabs do not
// overwrite each other's. The number in a key is the version of the format.

const CHAT = "kamerton.1.chat.";
const SETTING = "kamerton.1.setting.";

export function newChat() {
  return { id: crypto.getRandomValues(new Uint32Array(2)).join("-"), changed: 0, messages: [] };
}

function readChat(key) {
  try {
    const chat = JSON.parse(localStorage.getItem(key));
    return chat.messages.every((message) => typeof message.content === "string") ? [chat] : [];
  } catch {
    return []; // Damaged. It stays stored, and the other chats still open.
  }
}

/** The latest first. */
export function loadChats() {
  const keys = Object.keys(localStorage).filter((key) => key.startsWith(CHAT));
  return keys.flatMap(readChat).sort((a, b) => b.changed - a.changed);
}

/** Throws if the storage is full. */
export function saveChat(chat) {
  chat.changed = Date.now();
  localStorage.setItem(CHAT + chat.id, JSON.stringify(chat));
}

export const deleteChat = (chat) => localStorage.removeItem(CHAT + chat.id);
export const loadSetting = (name) => localStorage.getItem(SETTING + name) ?? "";
export const saveSetting = (name, value) => localStorage.setItem(SETTING + name, value);
