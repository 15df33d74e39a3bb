// Views describe elements with h(), and patch() changes only what differs. An element that stays is never
// replaced, so focus, selection, typed text and open sections outlast an update. Strings only ever become text.

const SVG = "http://www.w3.org/2000/svg";
// Control and direction characters could make one text look like another.
const HIDDEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]/g;
const shown = new WeakMap();

export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const hasProps = children[0]?.constructor === Object && !("tag" in children[0]);
  const { key, ...props } = hasProps ? children.shift() : {};
  if (classes.length || props.class) props.class = [...classes, props.class ?? ""].join(" ").trim();
  return { tag, key, props, children };
}

function visible(text) {
  const escape = (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`;
  return String(text).replaceAll("\r\n", "\n").replace(HIDDEN, escape);
}

// Without a key, a child is known by its place, and an absent child keeps its place.
function keyed(children, prefix = "") {
  return children.flatMap((child, index) => {
    if (Array.isArray(child)) return keyed(child, `${prefix}${index}.`);
    if (child == null || child === false || child === "") return [];
    return [[`${prefix}${child.key == null ? index : `=${child.key}`}:${child.tag}`, child]];
  });
}

function create(parent, view) {
  if (!view.tag) return document.createTextNode("");
  const drawn = view.tag === "svg" || parent.namespaceURI === SVG;
  return drawn ? document.createElementNS(SVG, view.tag) : document.createElement(view.tag);
}

function update(node, view, key) {
  const before = shown.get(node)?.view;
  shown.set(node, { key, view });
  if (!view.tag) {
    if (view !== before) node.data = visible(view);
    return;
  }
  for (const name of Object.keys({ ...before?.props, ...view.props })) {
    const value = view.props[name];
    if (value === before?.props[name]) continue;
    if (name.startsWith("on")) node[name] = value;
    else if (value == null || value === false) node.removeAttribute(name);
    else node.setAttribute(name, value === true ? "" : value);
  }
  patch(node, view.children);
}

export function patch(parent, children) {
  const wanted = new Map(keyed(children));
  const present = new Map();
  for (const node of [...parent.childNodes]) {
    const key = shown.get(node)?.key;
    if (wanted.has(key)) present.set(key, node);
    else node.remove();
  }
  let next = parent.firstChild;
  for (const [key, view] of wanted) {
    const node = present.get(key) ?? create(parent, view);
    // Moving an element takes its focus away, so those before it move instead.
    if (node === next || node.contains(document.activeElement)) next = node.nextSibling;
    else parent.insertBefore(node, next);
    update(node, view, key);
  }
}
