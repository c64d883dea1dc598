import { copyButton, element } from "./dom.js";
import { renderMarkdown } from "./markdown.js";

const ENDINGS = { length: "cut off at the limit", stopped: "stopped" };

function describe({ timings, ending }) {
  const figures = timings && [
    `${timings.predicted_n} tokens at ${timings.predicted_per_second.toFixed(1)} a second`,
    `prompt: ${timings.cache_n} cached, ${timings.prompt_n} new in ${timings.prompt_ms.toFixed(0)} ms`,
  ];
  return [...(figures ?? []), ENDINGS[ending]].filter(Boolean).join(" · ");
}

/** Keeps the leading blocks that have not changed, so that a selection in them survives. */
function replaceChanged(parent, nodes) {
  const changed = nodes.findIndex((node, index) => !node.isEqualNode(parent.children[index] ?? null));
  const kept = changed < 0 ? nodes.length : changed;
  [...parent.children].slice(kept).forEach((node) => node.remove());
  nodes.slice(kept).forEach((node) => parent.append(node));
}

/** Returns the message's node, and a function that brings it up to date. */
export function messageView(message, onRetry) {
  if (message.role === "user") {
    return { node: element("article", { className: "user", dir: "auto" }, message.content) };
  }
  const thoughts = element("div", { dir: "auto" });
  const reasoning = element("details", { className: "reasoning" }, element("summary", {}, "Reasoning"), thoughts);
  const content = element("div", { className: "content" });
  const figures = element("span", { className: "figures" });
  const retry = element("button", { className: "quiet retry", onclick: onRetry }, "Retry");
  const footer = element("footer", {}, copyButton(() => message.content), retry, figures);
  const update = () => {
    reasoning.hidden = !message.reasoning_content;
    thoughts.textContent = message.reasoning_content;
    replaceChanged(content, renderMarkdown(message.content));
    figures.textContent = describe(message);
  };
  update();
  return { node: element("article", { className: "assistant" }, reasoning, content, footer), update };
}
