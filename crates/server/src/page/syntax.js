// The Markdown that models write: CommonMark with tables and TeX, less the rules that would swallow their text.

import { MarkdownIt } from "./vendor/libraries.js";

const parser = new MarkdownIt({ html: false, linkify: true });
// Line breaks and the indent after them stay as text, and so does a line such as `[1]: https://example.com`.
parser.disable(["newline", "reference"]);
parser.validateLink = (address) => /^(https?:\/\/|mailto:)/i.test(address);
// `main.py` is no address.
parser.linkify.set({ fuzzyLink: false });

// Gives a rule the text that a sticky pattern matches, where the parser stands.
function inlineRule(before, name, pattern, use) {
  parser.inline.ruler.before(before, name, (state, silent) => {
    pattern.lastIndex = state.pos;
    const match = pattern.exec(state.src);
    if (!match || pattern.lastIndex > state.posMax) return false;
    if (!silent) use(state, match);
    state.pos += match[0].length;
    return true;
  });
}

// CommonMark makes emphasis of `2*3*4`, `x**2+y**2` and `__init__`, and drops a backslash that continues a line. Only
// ASCII operands count, since Chinese and Japanese put real emphasis inside a run of letters.
const LITERAL = /(?<=[A-Za-z0-9)\]])\*{1,2}(?=[A-Za-z0-9([]|[-.]\d)|_{2,}|\\\n/y;
inlineRule("escape", "literal", LITERAL, (state, [text]) => (state.pending += text));

// A single dollar follows Pandoc's rule, which leaves `$5 and $10` alone, and does not reach into code.
const INLINE_MATHS = new RegExp(
  [
    /\$\$(?<dollars>[^$`]{1,5000})\$\$/,
    /(?<!\w)\\\[(?<brackets>[^`]{1,5000}?)\\\]/,
    /\\\((?<parentheses>[^`]{1,1000}?)\\\)/,
    /(?<![\w$])\$(?!\s)(?<dollar>(?:\\.|[^$`\\\n]){1,1000})(?<!\s)\$(?![\w$])/,
  ]
    .map((pattern) => pattern.source)
    .join("|"),
  "y",
);

function pushMaths(state, { 0: markup, groups: { dollars, brackets, parentheses, dollar } }) {
  const meta = { display: Boolean(dollars ?? brackets) };
  const content = dollars ?? brackets ?? parentheses ?? dollar;
  return Object.assign(state.push("maths", "", 0), { content, markup, meta });
}

inlineRule("escape", "maths", INLINE_MATHS, pushMaths);

// Displayed maths is found before other blocks, since a line of it may be `=` or start with `-`.
const BLOCK_MATHS = /^\s*(?:\$\$(?<dollars>[^$]+)\$\$|\\\[(?<brackets>(?:(?!\\\])[^])+)\\\])\s*$/;
const MAX_MATHS_LINES = 100;

function blockMaths(state, start, end, silent) {
  const line = (index) => state.src.slice(state.bMarks[index] + state.tShift[index], state.eMarks[index]);
  if (!/^(\$\$|\\\[)/.test(line(start))) return false;
  for (let last = start, text = ""; last < Math.min(end, start + MAX_MATHS_LINES); last++) {
    text += `${line(last)}\n`;
    if (!/\$\$|\\\]/.test(text.slice(2))) continue;
    const match = BLOCK_MATHS.exec(text.trim());
    if (match && !silent) {
      state.line = last + 1;
      pushMaths(state, match).map = [start, state.line];
    }
    return Boolean(match);
  }
  return false;
}

parser.block.ruler.after("fence", "maths", blockMaths, { alt: ["paragraph", "blockquote", "list"] });

// The outermost blocks, each with its `source` and its `tokens`. One that would lose text has no tokens.
export function parse(text) {
  const lines = text.split(/\r\n?|\n/);
  const blocks = [];
  for (const token of parser.parse(text, {})) {
    if (token.level === 0 && token.nesting >= 0) blocks.push([]);
    blocks.at(-1).push(token);
  }
  return blocks.map((tokens) => {
    const source = lines.slice(...tokens[0].map).join("\n");
    return { source, tokens: isTooDeep(tokens) || hasSpareCells(tokens, lines) ? null : tokens };
  });
}

const isTooDeep = (tokens) => tokens.some((token) => token.level >= parser.options.maxNesting - 1);

// A table drops the cells that its header has no column for, as when one has a `|` in its code.
function hasSpareCells(tokens, lines) {
  if (tokens[0].type !== "table_open") return false;
  const cells = (line) => line.trim().replace(/^\||\|$/g, "").split(/(?<!\\)\|/);
  const [header, ...rows] = lines.slice(...tokens[0].map).map(cells);
  return rows.some((row) => row.slice(header.length).join("").trim());
}
