// Loads part of the page, and offers a retry if that fails.

import { createElement } from "./dom.js";

// Returns a function that calls `load`, and then `render` with its result. A failure is shown in
// `errorContainer`. Responses can arrive out of order, so only the latest call has any effect.
export function createLoader({ load, render, errorContainer, failureMessage }) {
  let latestCallId = 0;
  let notice;

  return async function runLoader(...args) {
    latestCallId += 1;
    const callId = latestCallId;
    const [outcome] = await Promise.allSettled([load(...args)]);
    if (callId !== latestCallId) return;
    if (notice?.contains(document.activeElement)) {
      errorContainer.parentElement.querySelector("h2[tabindex]").focus({ preventScroll: true });
    }
    notice?.remove();
    if (outcome.status === "fulfilled") {
      await render(outcome.value);
      return;
    }
    const onclick = () => runLoader(...args);
    const retryButton = createElement("button", { type: "button", class: "button", onclick }, "Retry");
    notice = createElement("p", { class: "notice" }, `${failureMessage} ${outcome.reason.message}`, retryButton);
    errorContainer.append(notice);
  };
}
