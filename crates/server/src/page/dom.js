// Making nodes, and changing the page without disturbing what the user is doing in it.

export const ui = Object.fromEntries([...document.querySelectorAll("[id]")].map((node) => [node.id, node]));

// A device whose keyboard is on its screen, and has no Shift+Enter.
export const touch = matchMedia("(pointer: coarse)");

// A child that is a string becomes a text node.
export function element(tag, children = [], properties = {}) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children) node.append(child);
  return node;
}

export function button(label, onclick = null, properties = {}) {
  return element("button", [label], { type: "button", onclick, ...properties });
}

// Makes `shown` equal to `wanted`, and returns the node that then stands there. A selection and the focus survive only
// in nodes that are kept, and a selection in text only if that is appended to.
export function patch(shown, wanted) {
  if (shown instanceof Text && wanted instanceof Text) {
    let same = 0;
    const [before, after] = [shown.data, wanted.data];
    while (same < before.length && before[same] === after[same]) same++;
    if (before !== after) shown.replaceData(same, before.length - same, after.slice(same));
  } else if (shown.cloneNode().isEqualNode(wanted.cloneNode())) {
    patchChildren(shown, [...wanted.childNodes]);
  } else {
    shown.replaceWith(wanted);
    return wanted;
  }
  return shown;
}

export function patchChildren(parent, wanted) {
  const shown = [...parent.childNodes];
  wanted.forEach((node, index) => (shown[index] ? patch(shown[index], node) : parent.append(node)));
  shown.slice(wanted.length).forEach((node) => node.remove());
}

export function setText(node, text) {
  patchChildren(node, text ? [new Text(text)] : []);
}

// Assigning a field its own value would move the caret, and end an input method's composition.
export function setValue(field, value) {
  if (field.value !== value) field.value = value;
}

export function submitOnEnter(field) {
  field.addEventListener("keydown", (event) => {
    // Safari ends a composition before it reports the Enter that ended it, and then gives this code.
    if (event.key !== "Enter" || event.isComposing || event.keyCode === 229) return;
    if (!event.ctrlKey && !event.metaKey && (event.shiftKey || touch.matches)) return;
    event.preventDefault();
    field.form.requestSubmit();
  });
}

// Says on the button whether it worked.
export async function copy(text, control) {
  // A page that comes over plain HTTP from another machine has no `navigator.clipboard`.
  const copied = await navigator.clipboard?.writeText(text).then(() => true, () => false);
  control.textContent = copied || copyByCommand(text) ? "Copied" : "Not copied";
  setTimeout(() => (control.textContent = "Copy"), 1500);
}

function copyByCommand(text) {
  const fill = (event) => {
    event.clipboardData.setData("text/plain", text);
    event.preventDefault();
  };
  document.addEventListener("copy", fill);
  const copied = document.execCommand("copy");
  document.removeEventListener("copy", fill);
  return copied;
}
