// Updates to a list of cards that keep the keyboard focus, and move no card under the pointer.

// Returns a function that focuses the same button on the focused item's card, or on the card that took its
// index. Returns null if no card has the focus.
export function captureCardFocus() {
  const card = document.activeElement?.closest(".cards > li");
  if (!card) return null;
  const list = card.parentElement;
  const cardIndex = [...list.children].indexOf(card);
  const buttonIndex = [...card.querySelectorAll("button")].indexOf(document.activeElement);
  return () => {
    const cards = [...list.children];
    const sameItemCard = cards.find(({ dataset }) => dataset.item === card.dataset.item);
    const nearestCard = cards[Math.min(cardIndex, cards.length - 1)];
    const target =
      sameItemCard?.querySelectorAll("button")[buttonIndex] ??
      nearestCard?.querySelector("button") ??
      list.parentElement.querySelector("[tabindex='-1'], input");
    target.focus({ preventScroll: true });
  };
}

export function replaceCards(list, cards) {
  const restoreFocus = list.contains(document.activeElement) ? captureCardFocus() : null;
  list.replaceChildren(...cards);
  restoreFocus?.();
}

// Calls `refresh` when the ratings change. For an edit made inside `panel`, calls `onDefer` instead, and
// `refresh` once the mouse leaves: a second click, for a half star, must reach the same card.
export function refreshOnRatingChange(ratingStore, panel, refresh, onDefer = () => {}) {
  let isDeferred = false;
  ratingStore.addEventListener("change", ({ detail }) => {
    isDeferred = panel.contains(detail.source ?? null);
    if (isDeferred) onDefer();
    else refresh();
  });
  panel.addEventListener("pointerleave", ({ pointerType }) => {
    if (!isDeferred || pointerType !== "mouse") return; // A touch leaves after every tap.
    isDeferred = false;
    refresh();
  });
}
