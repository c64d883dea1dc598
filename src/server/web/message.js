// How one message looks: at rest, while it streams, and while it is edited.

import { copyButton, element, quietButton, submitOnEnter } from "./dom.js";
import { imageView } from "./images.js";
import { MarkdownView } from "./markdown_view.js";

const ENDINGS = { length: "cut off at the limit", stopped: "stopped", edited: "edited" };

function describe({ model, timings, ending }) {
  const figures = timings && [
    `${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(1)} a second`,
    `prompt: ${timings.cache_n} cached, ${timings.prompt_n} new in ${timings.prompt_ms.toFixed(0)} ms`,
  ];
  return [model, ...(figures ?? []), ENDINGS[ending]].filter(Boolean).join(" · ");
}

const footer = (message, onEdit, ...rest) =>
  element("footer", {}, copyButton(() => message.content), quietButton("Edit", onEdit, "change"), ...rest);

export function questionView(message, { onEdit }) {
  const text = element("div", { className: "user", dir: "auto", hidden: !message.content }, message.content);
  const images = message.images ? element("div", { className: "images" }, message.images.map(imageView)) : [];
  return element("article", { className: "question" }, images, text, footer(message, onEdit));
}

/** `append` shows more of a reply that streams, and `finish` shows the message as it then is. */
export function replyView(message, { onEdit, onRetry }) {
  const thoughts = element("div", { dir: "auto" });
  const summary = element("summary", {}, "Reasoning");
  const reasoning = element("details", { className: "reasoning", hidden: true }, summary, thoughts);
  const content = new MarkdownView();
  const figures = element("span", { className: "figures" });
  const actions = footer(message, onEdit, quietButton("Retry", onRetry, "change retry"), figures);
  const node = element("article", { className: "assistant", ariaBusy: "true" }, reasoning, content.node, actions);
  const append = (delta) => {
    if (delta.reasoning_content) {
      reasoning.hidden = false;
      thoughts.append(delta.reasoning_content);
    }
    if (delta.content) {
      content.append(delta.content);
    }
  };
  const finish = () => {
    node.ariaBusy = null;
    reasoning.hidden = !message.reasoning_content;
    thoughts.textContent = message.reasoning_content;
    content.show(message.content);
    figures.textContent = describe(message);
    return node;
  };
  return { node, append, finish };
}

export function editorView(text, { action, hint, onSubmit, onCancel }) {
  const onkeydown = (event) => (event.key === "Escape" && !event.isComposing ? onCancel() : submitOnEnter(event));
  const field = element("textarea", { value: text, ariaLabel: "Edited message", dir: "auto", required: true, onkeydown });
  const onsubmit = (event) => {
    event.preventDefault();
    onSubmit(field.value);
  };
  const buttons = element(
    "div",
    { className: "buttons" },
    element("small", {}, hint),
    element("button", { type: "button", onclick: onCancel }, "Cancel"),
    element("button", { className: "primary" }, action),
  );
  return element("form", { className: "editor", onsubmit }, field, buttons);
}
