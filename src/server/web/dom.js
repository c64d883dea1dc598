/** Strings among the children become text nodes. Nothing on this page is ever parsed as HTML. */
export function element(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) {
    node.append(child);
  }
  return node;
}
