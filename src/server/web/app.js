// The open chat, the list of chats, and what the user does with them.

import { streamReply } from "./api.js";
import { element, submitOnEnter } from "./dom.js";
import { imagesOf, loadImage, sweepImages } from "./images.js";
import { editorView, questionView, replyView } from "./message.js";
import { chooseModel, chosenModel, hasSeveralModels, showModels, takesImages } from "./models.js";
import { editSettings, samplingSettings } from "./settings.js";
import { deleteChat, loadChat, loadChats, loadDraft, loadSetting, newChat, saveChat, saveDraft } from "./store.js";
import { openTray, setTray, trayImages, traySettled } from "./tray.js";

const page = (id) => document.getElementById(id);
const log = page("messages");
/** The address names the open chat, so that a reload or a bookmark finds it. */
const chatInAddress = () => loadChat(location.hash.slice(1)) ?? newChat();
let chat = chatInAddress();
/** The reply in progress, if there is one, and the controller that aborts it. */
let replying = null;
/** The ids of chats that a reply in progress must not save again. */
const deleted = new Set();

const hasText = (reply) => Boolean(reply.content || reply.reasoning_content);
const lastModel = () => chat.messages.findLast((message) => message.model)?.model;

function notify(text) {
  page("notice").textContent = text;
  page("notice").hidden = !text;
}

function notifyOf(error) {
  notify(error instanceof TypeError ? "The server cannot be reached." : error.message);
}

/** Frees the images that nothing shows. Those of a chat that is `dropped` go at once. */
function sweep(dropped = newChat()) {
  const used = new Set([...loadChats().flatMap(imagesOf), ...trayImages()]);
  sweepImages(used, imagesOf(dropped)).catch(console.warn);
}

function showHistory() {
  const entry = (stored) => {
    const title = stored.messages[0]?.content.slice(0, 80) || "An image";
    const remove = () => {
      if (confirm(`Delete the chat "${title}"?`)) {
        deleted.add(stored.id);
        deleteChat(stored);
        sweep(stored);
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
  history.replaceState(null, "", chat.messages.length > 0 ? `#${chat.id}` : location.pathname + location.search);
}

const actionsFor = (index) => ({ onEdit: () => edit(index), onRetry: retry });

function messageNode(index) {
  const message = chat.messages[index];
  return message.role === "user" ? questionView(message, actionsFor(index)) : replyView(message, actionsFor(index)).finish();
}

/** Draws the messages from `first` on. Those before it must be on the page already. */
function showChat(first = 0) {
  [...log.children].slice(first).forEach((node) => node.remove());
  for (let index = first; index < chat.messages.length; ++index) {
    log.append(messageNode(index));
  }
  log.scrollTop = log.scrollHeight;
  showHistory();
}

function open(other) {
  page("menu").ariaExpanded = "false";
  if (other.id !== chat.id) {
    replying?.controller.abort();
    chat = other;
    notify("");
    chooseModel(lastModel());
    showChat();
  }
}

function save(changed) {
  const { id } = changed;
  try {
    deleted.has(id) || saveChat(changed);
    if (changed.id !== id && changed.messages.length > 0) {
      notify("Another tab has changed this chat too. Both versions are in the list.");
    }
  } catch {
    notify("The browser's storage is full, so this chat is not saved. Delete some older chats.");
  }
  showHistory();
}

function setReplying(state) {
  replying = state;
  log.classList.toggle("replying", Boolean(state));
  page("send").hidden = Boolean(state);
  page("stop").hidden = !state;
}

/** Runs `change`, and keeps the end of the chat in view unless the user has scrolled away. */
function following(change) {
  const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 80;
  change();
  log.scrollTop = atEnd ? log.scrollHeight : log.scrollTop;
}

/** A model that takes no images is told that one was there, as it is of one that is lost. */
async function contentOf({ content, images }) {
  if (!images) {
    return content;
  }
  const urls = await Promise.all(images.map((id) => takesImages() && loadImage(id)));
  const text = (words) => ({ type: "text", text: words });
  const part = (url) => (url ? { type: "image_url", image_url: { url } } : text("[An image is left out.]"));
  return [...urls.map(part), text(content)];
}

async function requestFor(turns) {
  if (!chosenModel()) {
    await showModels(lastModel());
  }
  const system = loadSetting("system");
  const messageOf = async (turn) => ({ role: turn.role, content: await contentOf(turn), reasoning_content: turn.reasoning_content });
  const messages = await Promise.all(turns.map(messageOf));
  if (system) {
    messages.unshift({ role: "system", content: system });
  }
  return { model: chosenModel(), messages, ...samplingSettings() };
}

/** Fills in `reply` as it streams, and draws what is new at most once a frame. */
async function receive(turns, reply, view, signal) {
  let unseen = {};
  let frame = null;
  const draw = () => {
    following(() => view.append(unseen));
    unseen = {};
    frame = null;
  };
  try {
    const request = await requestFor(turns);
    reply.model = hasSeveralModels() ? request.model : undefined;
    for await (const { choices, timings } of streamReply(request, signal)) {
      for (const part of ["content", "reasoning_content"]) {
        const text = choices[0]?.delta[part] ?? "";
        reply[part] += text;
        unseen[part] = (unseen[part] ?? "") + text;
      }
      reply.ending = choices[0]?.finish_reason ?? reply.ending;
      reply.timings = timings ?? reply.timings;
      frame ??= requestAnimationFrame(draw);
    }
  } catch (error) {
    reply.ending = "stopped";
    if (!signal.aborted) {
      notifyOf(error);
    }
  }
  cancelAnimationFrame(frame);
  following(view.finish);
}

/**
 * Makes the open chat `turns` and a reply to them. Only the last turn may be new to the page. If no
 * reply comes, the chat's messages are `fallback`, and the result is false.
 */
async function answer(turns, fallback) {
  const own = chat;
  const reply = { role: "assistant", content: "", reasoning_content: "" };
  const view = replyView(reply, actionsFor(turns.length));
  own.messages = turns;
  showChat(turns.length - 1);
  own.messages = [...turns, reply];
  log.append(view.node);
  log.scrollTop = log.scrollHeight;
  setReplying({ reply, controller: new AbortController() });
  await receive(turns, reply, view, replying.controller.signal);
  setReplying(null);
  const answered = reply.ending !== "stopped" || hasText(reply);
  if (!answered) {
    own.messages = fallback;
    showChat();
  }
  save(own);
  return answered;
}

async function send(text, images) {
  const earlier = chat.messages;
  notify("");
  chat.messages = [...earlier, { role: "user", content: text, ...(images.length > 0 && { images }) }];
  save(chat);
  if (!(await answer(chat.messages, earlier))) {
    // The message goes back, to be changed or sent again.
    setDraft([text, page("prompt").value].filter(Boolean).join("\n"));
    setTray([...images, ...trayImages()]);
  }
}

/** Replaces the last reply, unless no other comes. */
function retry() {
  notify("");
  answer(chat.messages.slice(0, -1), chat.messages);
}

/** Whether the user has said more since the message at `index`. */
const hasLaterTurns = (index) => chat.messages.slice(index + 1).some(({ role }) => role === "user");

/** Asks again in other words. Later turns would be lost, so then a new chat branches off. */
async function resend(index, text) {
  const original = chat;
  const turns = [...chat.messages.slice(0, index), { ...chat.messages[index], content: text }];
  const own = hasLaterTurns(index) ? newChat() : chat;
  notify("");
  chat = own;
  if (!(await answer(turns, own.messages)) && chat === own) {
    chat = original;
    showChat();
    edit(index, text);
  }
}

function rewrite(index, text) {
  Object.assign(chat.messages[index], { content: text, ending: "edited", timings: undefined });
  log.children[index].replaceWith(messageNode(index));
  save(chat);
}

function edit(index, text = chat.messages[index].content) {
  const isQuestion = chat.messages[index].role === "user";
  const editor = editorView(text, {
    action: isQuestion ? "Ask again" : "Save",
    hint: isQuestion && hasLaterTurns(index) ? "This starts a new chat from here. The original stays." : "",
    onSubmit: (edited) => replying || (isQuestion ? resend : rewrite)(index, edited),
    onCancel: () => editor.replaceWith(messageNode(index)),
  });
  log.children[index].replaceWith(editor);
  editor.querySelector("textarea").focus();
}

function setDraft(text) {
  page("prompt").value = text;
  saveDraft(text);
}

/** Takes over what another tab has done to the open chat, unless this tab is changing it too. */
function followOtherTabs() {
  const stored = loadChat(chat.id);
  if (replying || log.querySelector(".editor") || (stored?.changed ?? 0) === chat.changed) {
    showHistory();
  } else {
    chat = stored ?? newChat();
    showChat();
  }
}

page("composer").onsubmit = async (event) => {
  event.preventDefault();
  await traySettled();
  const [text, images] = [page("prompt").value, trayImages()];
  if ((text.trim() || images.length > 0) && !replying) {
    setDraft("");
    setTray([]);
    send(text, images);
  }
};
page("prompt").value = loadDraft();
page("prompt").oninput = () => saveDraft(page("prompt").value);
page("prompt").onkeydown = submitOnEnter;
page("stop").onclick = () => replying?.controller.abort();
page("new").onclick = () => open(newChat());
page("menu").onclick = () => (page("menu").ariaExpanded = String(page("menu").ariaExpanded !== "true"));
page("backdrop").onclick = () => (page("menu").ariaExpanded = "false");
page("open-settings").onclick = async () => {
  await editSettings(chosenModel());
  notify("");
  showModels(lastModel()).catch(notifyOf);
};
addEventListener("hashchange", () => open(chatInAddress()));
addEventListener("storage", followOtherTabs);
addEventListener("pagehide", () => {
  if (replying && hasText(replying.reply)) {
    replying.reply.ending = "stopped";
    save(chat);
  }
});
openTray({
  check: () => {
    if (!takesImages()) {
      throw new Error("This model takes no images. Choose one that has a projector.");
    }
  },
  report: (error) => notify(error?.message ?? ""),
});
showChat();
sweep();
showModels(lastModel()).catch(notifyOf);
