// Chats and settings, in the browser's storage. Each chat has a key of its own, so two tabs do not
// overwrite each other's. The number in a key is the version of the format.

const CHAT = "kamerton.1.chat.";
const SETTING = "kamerton.1.setting.";
const DRAFT = "kamerton.1.draft";
const DRAFT_IMAGES = "kamerton.1.draft-images";

const newId = () => crypto.getRandomValues(new Uint32Array(2)).join("-");
export const newChat = () => ({ id: newId(), changed: 0, messages: [] });

/** Null if there is none, or if it is damaged. It then stays stored, and the other chats still open. */
export function loadChat(id) {
  try {
    const chat = JSON.parse(localStorage.getItem(CHAT + id));
    return chat.messages.every((message) => typeof message.content === "string") ? chat : null;
  } catch {
    return null;
  }
}

/** The latest first. */
export function loadChats() {
  const ids = Object.keys(localStorage).flatMap((key) => (key.startsWith(CHAT) ? [key.slice(CHAT.length)] : []));
  return ids.flatMap((id) => loadChat(id) ?? []).sort((a, b) => b.changed - a.changed);
}

/**
 * A chat that another tab has saved since this one read it takes a new id, so that both versions
 * stay. One with no messages is deleted. Throws if the storage is full.
 */
export function saveChat(chat) {
  const stored = loadChat(chat.id);
  if (stored && stored.changed !== chat.changed) {
    chat.id = newId();
  }
  if (chat.messages.length === 0) {
    deleteChat(chat);
    return;
  }
  const changed = Math.max(Date.now(), chat.changed + 1);
  localStorage.setItem(CHAT + chat.id, JSON.stringify({ ...chat, changed }));
  chat.changed = changed;
}

export const deleteChat = (chat) => localStorage.removeItem(CHAT + chat.id);
export const loadSetting = (name) => localStorage.getItem(SETTING + name) ?? "";
export const saveSetting = (name, value) => localStorage.setItem(SETTING + name, value);

/** The message that is being written, which belongs to one tab. */
export const loadDraft = () => sessionStorage.getItem(DRAFT) ?? "";
export const saveDraft = (text) => sessionStorage.setItem(DRAFT, text);
export const loadDraftImages = () => sessionStorage.getItem(DRAFT_IMAGES)?.split(" ").filter(Boolean) ?? [];
export const saveDraftImages = (ids) => sessionStorage.setItem(DRAFT_IMAGES, ids.join(" "));
