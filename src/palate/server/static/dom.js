// DOM helpers.

export const getElement = (id) => document.getElementById(id);

// Children are appended as nodes or text and never parsed, so a title cannot inject markup.
export function createElement(tag, attributes, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...children.filter(Boolean));
  return element;
}

const DEBOUNCE_MILLISECONDS = 120;

export function debounce(callback) {
  let timer;
  const cancel = () => clearTimeout(timer);
  function schedule() {
    cancel();
    timer = setTimeout(callback, DEBOUNCE_MILLISECONDS);
  }
  return { schedule, cancel };
}
