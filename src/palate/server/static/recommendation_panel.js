// The list of recommendations.

import { postJson } from "./api.js";
import { refreshOnRatingChange, replaceCards } from "./card_list.js";
import { getElement } from "./dom.js";
import { initializeFilters } from "./filters.js";
import { formatCount } from "./formatting.js";
import { createLoader } from "./loader.js";
import { formatRating } from "./rating_scale.js";
import { fetchReasons } from "./reasons.js";

const PAGE_SIZE = 10;

export function initializeRecommendationPanel(context) {
  const { model, scale, ratingStore, renderCard } = context;
  const list = getElement("list");
  const moreButton = getElement("more");
  const updateButton = getElement("update-list");
  const getFilterFields = initializeFilters(context, () => refreshList(PAGE_SIZE));
  let deferredEditCount = 0;

  // Returns up to `count` rows, other than those of the ids in `exclude`.
  async function fetchRows(count, exclude) {
    const editCount = deferredEditCount;
    const ratings = ratingStore.requestRows;
    const body = { ...getFilterFields(), ratings, exclude, n: count + 1, why: true, details: true };
    const { items } = await postJson("recommend", body);
    const addReasons = async (row) => ({ ...row, reasons: await fetchReasons(row, ratings, scale) });
    const rows = await Promise.all(items.slice(0, count).map(addReasons));
    return { rows, hasMore: items.length > count, isAppended: exclude.length > 0, editCount };
  }

  function describeList() {
    if (list.children.length === 0) return "Nothing is left. Try other filters.";
    const ratingCount = ratingStore.ratedRows.length;
    const source = ratingCount ? `From your ${formatCount(ratingCount, "rating")}.` : "Popular, until you rate.";
    return `${source} Numbers are your predicted rating out of ${formatRating(scale.max)}, ± the typical error.`;
  }

  function renderRows({ rows, hasMore, isAppended, editCount }) {
    const cards = rows.map(renderCard);
    if (isAppended) {
      list.append(...cards);
      // The button moves off the screen or is hidden, so reading continues at the first new card.
      if (document.activeElement === moreButton) (cards[0] ?? list.lastChild).querySelector("button").focus();
    } else {
      if (editCount !== deferredEditCount) return; // A card was rated while the request was in flight.
      replaceCards(list, cards);
      if (document.activeElement === updateButton) getElement("list-heading").focus({ preventScroll: true });
      updateButton.hidden = true;
      getElement("list-note").textContent = describeList();
    }
    moreButton.hidden = !hasMore || list.children.length + PAGE_SIZE >= model.limits.n;
  }

  const loadRows = createLoader({
    load: fetchRows,
    render: renderRows,
    errorContainer: getElement("errors"),
    failureMessage: "Your list could not be updated.",
  });

  async function refreshList(count = Math.max(PAGE_SIZE, list.children.length)) {
    if (ratingStore.isRestored) await loadRows(count, []);
  }

  refreshOnRatingChange(ratingStore, getElement("recommended"), refreshList, () => {
    deferredEditCount += 1;
    updateButton.hidden = false;
  });
  updateButton.addEventListener("click", async () => {
    await refreshList();
    list.firstChild?.scrollIntoView({ block: "nearest" });
  });
  moreButton.addEventListener("click", () => {
    const displayedItems = [...list.children].map(({ dataset }) => dataset.item);
    loadRows(PAGE_SIZE, displayedItems);
  });
}
