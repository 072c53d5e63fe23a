// Builds elements, and updates the page in place so that selections and open rows survive. Text is never parsed as HTML.

// Children are nodes or strings. Those that are false or empty are left out.
export function box(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter(Boolean));
  return node;
}

// A key lets a row keep its element when its list changes.
export function keyed(key, node) {
  node.dataset.key = key;
  return node;
}

function byKey(nodes) {
  const all = new Map();
  for (const node of nodes) {
    let key = node.dataset?.key ?? node.nodeName;
    while (all.has(key)) key += '+';
    all.set(key, node);
  }
  return all;
}

const selected = (node) => !getSelection().isCollapsed && getSelection().containsNode(node, true);

function update(node, next) {
  if (node.nodeType === Node.TEXT_NODE) {
    if (node.data !== next.data) node.data = next.data;
    return node;
  }
  for (const { name, value } of next.attributes) {
    if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  }
  updateChildren(node, [...next.childNodes]);
  return node;
}

// Moving or removing a node would clear a text selection in it. So while a row is selected, its list keeps its order and keeps that
// row.
function updateChildren(parent, children) {
  const old = byKey(parent.childNodes);
  const wanted = [...byKey(children)].map(([key, next]) => (old.has(key) ? update(old.get(key), next) : next));
  const pinned = [...old.values()].filter((node) => node.dataset?.key !== undefined && selected(node));
  [...old.values()].filter((node) => !wanted.includes(node) && !pinned.includes(node)).forEach((node) => node.remove());
  wanted.forEach((node, i) => {
    if (pinned.length === 0 && parent.childNodes[i] !== node) parent.insertBefore(node, parent.childNodes[i] ?? null);
    if (node.parentNode !== parent) parent.append(node);
  });
}

// show makes an element's content that of children, changing only what differs.
export const show = (id, ...children) => updateChildren(document.getElementById(id), [...box('div', '', ...children).childNodes]);
