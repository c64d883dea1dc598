// The part of Markdown that models write, as DOM nodes. HTML stays text, and images become links,
// so a reply can neither run nor fetch anything.

import { copyButton, element } from "./dom.js";

const MOST_DEPTH = 12;
const FENCE = /^(\s*)(`{3,}|~{3,})\s*([^\s`]*)[^`]*$/;
const HEADING = /^(#{1,6})\s+(.*)/;
const RULE = /^ {0,3}([-*_])( *\1){2,} *$/;
const ITEM = /^(\s*)(?:[-*+]|(\d{1,9})[.)])\s+/;
const QUOTE = /^ {0,3}> ?/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[\s|:-]+$/;
// Spans are bounded, so that unclosed marks cannot make a long line slow.
const SPAN = new RegExp(
  [
    /\\(?<escaped>[\\`*_~|[\]()#<>!-])/,
    /(?<ticks>`{1,3})(?<code>.{1,500}?)\k<ticks>/,
    /!?\[(?<label>[^[\]\n]{0,300})\]\((?<url>https?:\/\/[^\s)]{1,2000})\)/,
    /\*\*(?<strong>\S.{0,500}?)\*\*(?!\*)/,
    /~~(?<del>\S.{0,500}?)~~/,
    /(?<![\w*])(?<mark>[*_])(?<em>[^\s*_].{0,500}?)(?<!\s)\k<mark>(?![\w*])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "g",
);

function span({ escaped, code, label, url, strong, del, em }, depth) {
  if (url) {
    return element("a", { href: url, target: "_blank", rel: "noreferrer" }, label || url);
  }
  if (escaped || code) {
    return escaped ?? element("code", {}, code);
  }
  return element(strong ? "strong" : del ? "del" : "em", {}, inline(strong ?? del ?? em, depth + 1));
}

function inline(text, depth = 0) {
  const nodes = [];
  let done = 0;
  for (const match of depth < MOST_DEPTH ? text.matchAll(SPAN) : []) {
    nodes.push(text.slice(done, match.index), span(match.groups, depth));
    done = match.index + match[0].length;
  }
  return [...nodes, text.slice(done)];
}

const indentOf = (line) => line.length - line.trimStart().length;
const dedent = (line, width) => line.slice(Math.min(width, indentOf(line)));

class Blocks {
  next = 0;

  constructor(lines, depth) {
    this.lines = lines;
    this.depth = depth;
  }

  read() {
    const nodes = [];
    for (this.takeBlank(); this.next < this.lines.length; this.takeBlank()) {
      nodes.push((this.opener() ?? this.paragraph).call(this));
    }
    return nodes;
  }

  /** The method that reads the block starting at the next line, unless that is a paragraph. */
  opener() {
    const line = this.lines[this.next];
    const nests = this.depth < MOST_DEPTH;
    if (FENCE.test(line)) return this.code;
    if (HEADING.test(line)) return this.heading;
    if (RULE.test(line)) return this.rule;
    if (nests && ITEM.test(line)) return this.list;
    if (nests && QUOTE.test(line)) return this.quote;
    if (line.includes("|") && TABLE_RULE.test(this.lines[this.next + 1] ?? "")) return this.table;
    return null;
  }

  take() {
    return this.lines[this.next++];
  }

  takeWhile(belongs) {
    const first = this.next;
    while (this.next < this.lines.length && belongs(this.lines[this.next])) {
      ++this.next;
    }
    return this.lines.slice(first, this.next);
  }

  takeBlank() {
    this.takeWhile((line) => !line.trim());
  }

  nested(lines) {
    return new Blocks(lines, this.depth + 1).read();
  }

  paragraph() {
    const lines = this.takeWhile((line) => line.trim() && !this.opener());
    return element("p", { dir: "auto" }, inline(lines.join("\n")));
  }

  heading() {
    const [, marks, text] = HEADING.exec(this.take());
    return element(`h${Math.min(marks.length + 1, 6)}`, { dir: "auto" }, inline(text));
  }

  rule() {
    this.take();
    return element("hr");
  }

  /** A fence that has not closed yet runs to the end. */
  code() {
    const [, indent, fence, language] = FENCE.exec(this.take());
    const closer = new RegExp(`^\\s*${fence}+\\s*$`);
    const lines = this.takeWhile((line) => !closer.test(line));
    this.take();
    const text = lines.map((line) => dedent(line, indent.length)).join("\n");
    return element(
      "figure",
      { className: "code" },
      element("figcaption", {}, element("span", {}, language), copyButton(() => text)),
      element("pre", {}, element("code", {}, text)),
    );
  }

  quote() {
    const lines = this.takeWhile((line) => QUOTE.test(line));
    return element("blockquote", {}, this.nested(lines.map((line) => line.replace(QUOTE, ""))));
  }

  list() {
    const [, indent, number] = ITEM.exec(this.lines[this.next]);
    const list = number ? element("ol", { start: Number(number) }) : element("ul");
    for (let item; (item = ITEM.exec(this.lines[this.next] ?? "")) && !item[2] === !number; ) {
      const first = this.take().slice(item[0].length);
      const rest = this.takeWhile((line) => !line.trim() || indentOf(line) > indent.length + 1);
      const lines = [first, ...rest.map((line) => dedent(line, item[0].length))];
      list.append(element("li", {}, this.nested(lines)));
    }
    return list;
  }

  table() {
    const row = (tag, line) => {
      const cells = line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
      return element("tr", {}, cells.map((cell) => element(tag, {}, inline(cell.trim()))));
    };
    const [head, , ...body] = this.takeWhile((line) => line.includes("|"));
    return element("table", {}, row("th", head), body.map((line) => row("td", line)));
  }
}

export function renderMarkdown(text) {
  return new Blocks(text.split(/\r?\n/), 0).read();
}
