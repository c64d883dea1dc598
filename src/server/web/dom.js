/** Strings among the children become text nodes. Nothing on this page is ever parsed as HTML. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) {
    node.append(child);
  }
  return node;
}

/** Browsers offer the clipboard only on localhost and over TLS. Elsewhere the button is hidden. */
export function copyButton(text) {
  const copy = async () => {
    await navigator.clipboard.writeText(text());
    button.classList.add("done");
  };
  const onanimationend = () => button.classList.remove("done");
  const button = element("button", { className: "quiet", hidden: !navigator.clipboard, onclick: copy, onanimationend }, "Copy");
  return button;
}
