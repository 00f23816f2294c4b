// The control on each card: five stars, and a button that removes the rating.

import { createElement } from "./dom.js";
import { getDisplayName, getShortName } from "./formatting.js";
import { formatRating } from "./rating_scale.js";

const FOCUS_OFFSET_BY_KEY = { ArrowRight: 1, ArrowLeft: -1 };

// Returns a function that renders the control for a row.
export function createStarWidgetRenderer(scale, ratingStore) {
  const rowByWidget = new WeakMap();
  let lastEditedWidget;

  // Where the scale has half stars, a second click on the same star subtracts half a star.
  function setRating(widget, starValue) {
    const row = rowByWidget.get(widget);
    const isRepeated = ratingStore.getRating(row) === starValue;
    const rating = isRepeated ? starValue - scale.halfStarValue : starValue;
    const description = `You gave ${scale.formatWithUnit(rating)} to ${getShortName(row)}`;
    const amendsPrevious = isRepeated && widget === lastEditedWidget;
    ratingStore.addRatings([{ ...row, rating }], { description, source: widget, amendsPrevious });
  }

  function removeRating(widget) {
    const row = rowByWidget.get(widget);
    widget.firstChild.focus();
    ratingStore.removeRating(row, { description: `Removed your rating of ${getShortName(row)}`, source: widget });
  }

  function updateWidget(widget) {
    const rating = ratingStore.getRating(rowByWidget.get(widget));
    const filledStars = rating === null ? 0 : scale.convertToStars(rating);
    const selectedStar = rating === null ? 0 : Math.max(1, Math.ceil(filledStars));
    widget.classList.toggle("rated", rating !== null);
    for (const [index, starValue] of scale.starValues.entries()) {
      const star = index + 1;
      const button = widget.children[index];
      if (filledStars >= star) button.dataset.fill = "full";
      else button.dataset.fill = filledStars > index ? "half" : "none";
      if (!scale.isFiveStar) button.dataset.value = formatRating(star === selectedStar ? rating : starValue);
      button.setAttribute("aria-pressed", star === selectedStar);
      button.tabIndex = star === Math.max(1, selectedStar) ? 0 : -1;
    }
  }

  ratingStore.addEventListener("change", ({ detail }) => {
    lastEditedWidget = detail.source;
    for (const widget of document.querySelectorAll(".stars")) updateWidget(widget);
  });

  // A toolbar with a roving tabindex: the arrow keys move between stars, and Enter or Space rates.
  return function renderStarWidget(row) {
    const buttons = scale.starValues.map((value) => {
      const label = scale.isFiveStar ? `${value} of 5 stars` : scale.formatWithUnit(value);
      const onclick = () => setRating(widget, value);
      return createElement("button", { type: "button", class: "star", "aria-label": label, onclick });
    });
    const removeAttributes = { type: "button", class: "remove", tabindex: -1, "aria-label": "Remove this rating" };
    buttons.push(createElement("button", { ...removeAttributes, onclick: () => removeRating(widget) }, "×"));
    const onkeydown = (event) => {
      const offset = FOCUS_OFFSET_BY_KEY[event.key];
      if (!offset || event.altKey || event.metaKey) return;
      buttons[buttons.indexOf(event.target) + offset]?.focus();
      event.preventDefault();
    };
    const attributes = { class: "stars", role: "toolbar", "aria-label": `Rate ${getDisplayName(row)}`, onkeydown };
    const widget = createElement("div", attributes, ...buttons);
    rowByWidget.set(widget, row);
    updateWidget(widget);
    return widget;
  };
}
