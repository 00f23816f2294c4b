// The items to rate: search results, onboarding items, or the user's own ratings.

import { getJson } from "./api.js";
import { refreshOnRatingChange, replaceCards } from "./card_list.js";
import { debounce, getElement } from "./dom.js";
import { createLoader } from "./loader.js";
import { getParameter, setParameters } from "./navigation.js";

const SEARCH_RESULT_COUNT = 12;
const MAX_DISPLAYED_RATINGS = 200;
const TAB_NAMES = ["starters", "rated"];

function describeScale(scale) {
  const range = `Ratings run from ${scale}.`;
  return scale.halfStarValue ? `${range} Press a star twice for a half.` : range;
}

// Returns a function that selects one of `TAB_NAMES`.
export function initializeRatingPanel({ scale, wording, ratingStore, renderCard }) {
  const searchInput = getElement("search");
  const list = getElement("rating-list");
  const getQuery = () => searchInput.value.trim();
  let activeTab = getParameter("tab") === "rated" ? "rated" : "starters";
  let onboardingResponse;

  async function fetchItems() {
    const query = getQuery();
    if (query) {
      const { items } = await getJson("search", { q: query, n: SEARCH_RESULT_COUNT });
      return { items, note: items.length ? "" : `Nothing matches “${query}”.` };
    }
    if (activeTab === "starters") {
      onboardingResponse ??= await getJson("starters");
      return { items: onboardingResponse.items, note: "" };
    }
    if (!ratingStore.isRestored) return { items: [], note: "" };
    const ratedRows = ratingStore.ratedRows.toReversed();
    if (ratedRows.length === 0) return { items: [], note: "You have rated nothing yet." };
    const note = ratedRows.length > MAX_DISPLAYED_RATINGS ? "These are the newest. Search for any other." : "";
    return { items: ratedRows.slice(0, MAX_DISPLAYED_RATINGS), note };
  }

  function renderItems({ items, note }) {
    replaceCards(list, items.map(renderCard));
    getElement("rating-list-note").textContent = note;
    for (const name of TAB_NAMES) {
      getElement(`show-${name}`).setAttribute("aria-pressed", name === activeTab && !getQuery());
    }
  }

  const loadItems = createLoader({
    load: fetchItems,
    render: renderItems,
    errorContainer: getElement("errors"),
    failureMessage: "The items to rate could not be loaded.",
  });

  async function changeView() {
    await loadItems();
    list.scrollTo(0, 0);
  }

  const saveView = () => setParameters({ q: getQuery(), tab: activeTab === "rated" ? activeTab : "" });

  function selectTab(name) {
    activeTab = name;
    searchInput.value = "";
    saveView();
    changeView();
  }

  searchInput.placeholder = wording.searchLabel;
  searchInput.ariaLabel = wording.searchLabel;
  searchInput.value = getParameter("q").slice(0, searchInput.maxLength);
  getElement("show-starters").textContent = wording.onboardingLabel;
  getElement("scale-note").textContent = describeScale(scale);

  const debouncedSearch = debounce(changeView);
  searchInput.addEventListener("input", () => {
    saveView();
    debouncedSearch.schedule();
  });
  getElement("search-form").addEventListener("submit", async (event) => {
    event.preventDefault();
    debouncedSearch.cancel();
    await changeView();
    list.querySelector("[role='toolbar'] [tabindex='0']")?.focus();
  });
  for (const name of TAB_NAMES) getElement(`show-${name}`).addEventListener("click", () => selectTab(name));
  getElement("clear").addEventListener("click", () => {
    if (!confirm("Remove all your ratings from this browser?")) return;
    getElement("show-starters").focus();
    ratingStore.clearRatings({ description: "Removed all your ratings" });
    selectTab("starters");
  });
  ratingStore.addEventListener("change", () => {
    const ratingCount = ratingStore.ratedRows.length;
    const suffix = ratingCount ? ` (${ratingCount.toLocaleString("en")})` : "";
    getElement("show-rated").textContent = `Your ratings${suffix}`;
    getElement("clear").hidden = !ratingStore.rows.length;
  });
  refreshOnRatingChange(ratingStore, list, () => {
    if (activeTab === "rated" && !getQuery()) loadItems();
  });
  loadItems();
  return selectTab;
}
