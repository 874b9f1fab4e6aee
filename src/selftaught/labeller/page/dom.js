// Building elements. Text only ever goes in as text, so no file's or class's name can become markup.

export const $ = (selector) => document.querySelector(selector);

export function element(tag, properties = {}, ...children) {
  const made = document.createElement(tag);
  Object.assign(made, properties);
  made.append(...children.filter(Boolean));
  return made;
}

export const percent = (share) => `${Math.round(100 * share)}%`;

export const counted = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

export function notify(message) {
  $("#notice").textContent = message;
  $("#notice").hidden = !message;
}
