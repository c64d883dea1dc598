import { modelName, streamReply } from "./api.js";
import { element } from "./dom.js";
import { messageView } from "./message.js";
import { deleteChat, loadChats, loadSetting, newChat, saveChat, saveSetting } from "./store.js";

const page = (id) => document.getElementById(id);
let chat = newChat();
/** Aborts the reply in progress, if there is one. */
let replying = null;
/** The ids of chats that a reply in progress must not save again. */
const deleted = new Set();

function notify(text) {
  page("notice").textContent = text;
  page("notice").hidden = !text;
}

function showHistory() {
  const entry = (stored) => {
    const title = stored.messages[0]?.content.slice(0, 80) ?? "";
    const remove = () => {
      if (confirm(`Delete the chat "${title}"?`)) {
        deleted.add(stored.id);
        deleteChat(stored);
        stored.id === chat.id ? open(newChat()) : showHistory();
      }
    };
    return element(
      "li",
      { ariaCurrent: stored.id === chat.id ? "true" : null },
      element("button", { className: "title", onclick: () => open(stored) }, title),
      element("button", { ariaLabel: "Delete", onclick: remove }, "×"),
    );
  };
  page("chats").replaceChildren(...loadChats().map(entry));
}

function showChat() {
  page("messages").replaceChildren(...chat.messages.map((message) => messageView(message, retry).node));
  page("messages").scrollTop = page("messages").scrollHeight;
  showHistory();
}

function open(other) {
  page("menu").ariaExpanded = "false";
  if (other.id !== chat.id) {
    replying?.abort();
    chat = other;
    notify("");
    showChat();
  }
}

function save(changed) {
  try {
    changed.messages.length > 0 && !deleted.has(changed.id) ? saveChat(changed) : deleteChat(changed);
  } catch {
    notify("The browser's storage is full, so this chat is not saved. Delete some older chats.");
  }
  showHistory();
}

function setReplying(controller) {
  replying = controller;
  page("send").hidden = Boolean(controller);
  page("stop").hidden = !controller;
}

/** Fills in `reply` as it streams, and draws it at most once a frame. */
async function receive(messages, reply, signal) {
  const log = page("messages");
  const view = messageView(reply, retry);
  view.node.ariaBusy = "true";
  log.append(view.node);
  log.scrollTop = log.scrollHeight;
  let frame = null;
  const draw = () => {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
    view.update();
    log.scrollTop = following ? log.scrollHeight : log.scrollTop;
    frame = null;
  };
  try {
    for await (const { choices, timings } of streamReply(messages, signal)) {
      reply.content += choices[0]?.delta.content ?? "";
      reply.reasoning_content += choices[0]?.delta.reasoning_content ?? "";
      reply.ending = choices[0]?.finish_reason ?? reply.ending;
      reply.timings = timings ?? reply.timings;
      frame ??= requestAnimationFrame(draw);
    }
  } catch (error) {
    reply.ending = "stopped";
    if (!signal.aborted) {
      notify(error instanceof TypeError ? "The server cannot be reached." : error.message);
    }
  }
  cancelAnimationFrame(frame);
  view.node.ariaBusy = null;
  draw();
}

/** Answers the chat's last message. Returns false, and adds no reply, if nothing came. */
async function answer(own) {
  notify("");
  showChat();
  const system = loadSetting("system");
  const turns = own.messages.map(({ role, content, reasoning_content }) => ({ role, content, reasoning_content }));
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const controller = new AbortController();
  own.messages.push(reply);
  setReplying(controller);
  await receive(system ? [{ role: "system", content: system }, ...turns] : turns, reply, controller.signal);
  setReplying(null);
  const answered = Boolean(reply.ending !== "stopped" || reply.content || reply.reasoning_content);
  if (!answered) {
    own.messages.pop();
  }
  return answered;
}

async function send(text) {
  const own = chat;
  own.messages.push({ role: "user", content: text });
  save(own);
  if (!(await answer(own))) {
    // The message goes back, to be changed or sent again.
    own.messages.pop();
    page("prompt").value = [text, page("prompt").value].filter(Boolean).join("\n");
    showChat();
  }
  save(own);
}

/** Replaces the last reply, unless no other comes. */
async function retry() {
  const own = chat;
  const earlier = own.messages.pop();
  if (!(await answer(own))) {
    own.messages.push(earlier);
    showChat();
  }
  save(own);
}

function showModel() {
  modelName().then(
    (name) => (page("model").textContent = name),
    (error) => notify(error.message),
  );
}

page("composer").onsubmit = (event) => {
  event.preventDefault();
  const text = page("prompt").value;
  if (text.trim() && !replying) {
    page("prompt").value = "";
    send(text);
  }
};
page("prompt").onkeydown = (event) => {
  // On a touch screen, Enter is the only way to a new line.
  if (event.key === "Enter" && !event.shiftKey && !event.isComposing && !matchMedia("(pointer: coarse)").matches) {
    event.preventDefault();
    page("composer").requestSubmit();
  }
};
page("stop").onclick = () => replying?.abort();
page("new").onclick = () => open(newChat());
page("menu").onclick = () => (page("menu").ariaExpanded = String(page("menu").ariaExpanded !== "true"));
page("backdrop").onclick = () => (page("menu").ariaExpanded = "false");
page("open-settings").onclick = () => page("settings").showModal();
page("close-settings").onclick = () => page("settings").close();
page("settings").onclose = () => {
  notify("");
  showModel();
};
for (const name of ["system", "key"]) {
  page(name).value = loadSetting(name);
  page(name).oninput = () => saveSetting(name, page(name).value);
}
addEventListener("storage", showHistory);
addEventListener("pagehide", () => replying && save(chat));
showHistory();
showModel();
