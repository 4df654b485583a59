// Builds elements. Children are only ever nodes or text, so no value or name is read as markup.

/** A prop named `on…` is a listener, and the others are attributes. False and null, as props or children, are left out. */
export function h(tag, props = {}, ...children) {
  return furnish(document.createElement(tag), props, children);
}

export function svg(tag, props = {}, ...children) {
  return furnish(document.createElementNS("http://www.w3.org/2000/svg", tag), props, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isPresent));
  return element;
}

/** Like `fill`, but the focus passes to the new control that has the same `data-key`, or else to the element. */
export function refill(element, ...children) {
  const hadFocus = element.contains(document.activeElement);
  const key = document.activeElement?.dataset.key;
  fill(element, children);
  if (!hadFocus) return;
  const heir = [...element.querySelectorAll("[data-key]:enabled")].find((control) => control.dataset.key === key);
  (heir ?? element).focus();
}

let lastId = 0;

export function newId() {
  return `id${++lastId}`;
}

function furnish(element, props, children) {
  for (const [name, value] of Object.entries(props).filter(([, value]) => isPresent(value))) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, children);
}

function isPresent(value) {
  return value !== null && value !== undefined && value !== false;
}
