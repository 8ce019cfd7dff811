// Building and updating elements. Text goes in as text nodes only, so no name can become markup.

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children);
  return node;
}

export function element(tag, attributes = {}, ...children) {
  return fill(document.createElement(tag), attributes, children);
}

export function svgElement(tag, attributes = {}, ...children) {
  return fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** Leaves equal text alone, which keeps a selection and keeps screen readers quiet. */
export function setText(node, text) {
  if (node.textContent !== String(text)) node.textContent = text;
}

const keys = new WeakMap();

/** Gives `parent` one child for each item. A child whose key stays is kept, and so is its focus. */
export function syncChildren(parent, items, { key, create, update = () => {} }) {
  const wanted = new Set(items.map(key));
  const kept = new Map();
  for (const child of [...parent.children]) {
    if (wanted.has(keys.get(child))) kept.set(keys.get(child), child);
    else child.remove();
  }
  items.forEach((item, index) => {
    const child = kept.get(key(item, index)) ?? create(item, index);
    keys.set(child, key(item, index));
    update(child, item);
    if (parent.children[index] !== child) parent.insertBefore(child, parent.children[index] ?? null);
  });
}

/** Sets a select's options from [value, label] pairs. Its choice stays if it is still there. */
export function setOptions(select, options) {
  syncChildren(select, options, {
    key: ([value]) => value,
    create: ([value]) => element("option", { value }),
    update: (option, [, label]) => setText(option, label),
  });
}
