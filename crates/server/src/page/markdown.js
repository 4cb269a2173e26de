// From the parser's tokens to nodes. No HTML is ever written: text becomes text nodes, and an image becomes a link.

import { button, element, patch } from "./dom.js";
import { parse } from "./syntax.js";
import { lowlight, temml } from "./vendor/libraries.js";

// A block that is being written is made again for each frame, so a longer one stays plain.
const MAX_STYLED_LENGTH = 30_000;

// The text that each block on the page was made from.
const sources = new WeakMap();

export function drawMarkdown(parent, text) {
  const [shown, blocks] = [[...parent.childNodes], parse(text)];
  blocks.forEach(({ source, tokens }, index) => {
    if (shown[index] && sources.get(shown[index]) === source) return;
    const made = tokens && build(tokens)[0];
    const node = made instanceof Element ? made : element("p", [source]);
    if (!node.matches(".code, .maths")) node.dir = "auto";
    sources.set(shown[index] ? patch(shown[index], node) : parent.appendChild(node), source);
  });
  shown.slice(blocks.length).forEach((node) => node.remove());
}

function build(tokens) {
  const open = [new DocumentFragment()];
  for (const token of tokens) {
    if (token.nesting > 0) open.push(open.at(-1).appendChild(container(token)));
    else if (token.nesting < 0) open.pop();
    else for (const node of leaf(token)) open.at(-1).append(node);
  }
  return [...open[0].childNodes];
}

function container(token) {
  if (token.tag === "a") return link(token.attrGet("href"), []);
  // The page's own heading is the only h1.
  const node = element(token.tag.replace(/^h([1-5])$/, (_, level) => `h${Number(level) + 1}`));
  if (token.attrGet("start") !== null) node.start = token.attrGet("start");
  if (token.attrGet("style")) node.className = token.attrGet("style").replace("text-align:", "");
  return node;
}

function leaf({ type, content, children, info, markup, attrs, meta }) {
  switch (type) {
    case "inline":
      return build(children);
    case "code_inline":
      return [element("code", [content])];
    case "fence":
    case "code_block":
      return [code(content.replace(/\n$/, ""), info.trim().split(/\s/)[0].toLowerCase())];
    case "maths":
      return [maths(content, markup, meta.display)];
    case "image": {
      const { src } = Object.fromEntries(attrs);
      return [link(src, [content || src])];
    }
    case "hr":
      return [element("hr")];
    default:
      return content ? [content] : [];
  }
}

function link(href, children) {
  return element("a", children, { href, title: href, target: "_blank", rel: "noopener noreferrer" });
}

function code(text, language) {
  const styled = lowlight.registered(language) && text.length <= MAX_STYLED_LENGTH;
  const span = ({ value, children, properties }) =>
    value ?? element("span", children.map(span), { className: properties.className.join(" ") });
  const parts = styled ? lowlight.highlight(language, text).children.map(span) : [text];
  return element("div", [button("Copy"), element("pre", [element("code", parts)])], { className: "code" });
}

// What is not valid TeX is shown as it was written. Temml refuses \href, \includegraphics and the like by default.
function maths(tex, written, displayMode) {
  // Temml gives \pmb a style attribute, which the page's policy refuses.
  const macros = { "\\pmb": "\\boldsymbol" };
  const node = element("span", [], { className: displayMode ? "maths display" : "maths" });
  try {
    temml.render(tex, node, { displayMode, macros, throwOnError: true, maxSize: [10, 100] });
  } catch {
    return written;
  }
  // \label and \ref would name and link to parts of the page.
  for (const name of ["id", "href"]) node.querySelectorAll(`[${name}]`).forEach((part) => part.removeAttribute(name));
  return node;
}
