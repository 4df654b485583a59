// Modal dialogs. The browser keeps the focus inside one, closes it on Escape, and then gives the focus back.

import { h, newId } from "../lib/dom.js";

/** `build` gets a function that closes the dialog with a result. Gives that result, or undefined if dismissed. */
export function openDialog(title, build, { isWide = false } = {}) {
  return new Promise((resolve) => {
    const id = newId();
    const dialog = h("dialog", { "aria-labelledby": id, class: isWide && "wide" });
    let result;
    const close = (value) => {
      result = value;
      dialog.close();
    };
    dialog.addEventListener("close", () => {
      dialog.remove();
      resolve(result);
    });
    dialog.append(h("h2", { id }, title), h("div", { class: "stack" }, build(close)));
    document.body.append(dialog);
    dialog.showModal();
  });
}

export function inform(title, content, options) {
  const closer = (close) => h("button", { type: "button", onclick: () => close() }, "Close");
  return openDialog(title, (close) => [content, h("div", { class: "buttons" }, closer(close))], options);
}
