// The entry point: loads the model's description, and connects the parts of the page.

import { getJson, matchRows } from "./api.js";
import { createCardRenderer } from "./cards.js";
import { getElement } from "./dom.js";
import { initializeFileImport, showImportStatus } from "./file_import.js";
import { formatCount } from "./formatting.js";
import { initializeItemDialog } from "./item_dialog.js";
import { createLoader } from "./loader.js";
import { initializeRatingPanel } from "./rating_panel.js";
import { RatingScale } from "./rating_scale.js";
import { RatingStore } from "./rating_store.js";
import { initializeRecommendationPanel } from "./recommendation_panel.js";
import { createStarWidgetRenderer } from "./star_widget.js";
import { initializeUndoBar } from "./undo_bar.js";
import { selectWording } from "./wording.js";

// The objects that the parts of the page share.
function createContext(model) {
  const scale = new RatingScale(model.scale);
  const wording = selectWording(model);
  const ratingStore = new RatingStore(scale);
  const renderControl = createStarWidgetRenderer(scale, ratingStore);
  const renderCard = createCardRenderer({ scale, wording, renderControl });
  return { model, scale, wording, ratingStore, renderControl, renderCard };
}

function describeTrainingData({ model, wording }) {
  const ratings = formatCount(model.ratings, "rating");
  const size = `${ratings} of ${formatCount(model.items, wording.itemNoun)} by ${formatCount(model.users, "user")}`;
  return `Learned from ${model.simulated ? "simulated data: " : ""}${size}.`;
}

function initializePage(model) {
  const context = createContext(model);
  const { ratingStore } = context;
  getElement("about").textContent = describeTrainingData(context);
  initializeRecommendationPanel(context);
  const selectTab = initializeRatingPanel(context);
  initializeFileImport(context, () => selectTab("rated"));
  initializeItemDialog(context);
  initializeUndoBar(ratingStore);

  ratingStore.addEventListener("storageerror", () => {
    showImportStatus("This browser cannot store your ratings, so they last until you close the page.");
  });
  const restoreRatings = createLoader({
    load: () => ratingStore.restoreRatings(matchRows),
    render: () => {}, // The store's "change" event updates the page.
    errorContainer: getElement("errors"),
    failureMessage: "Your ratings are safe in this browser, but could not be loaded.",
  });
  addEventListener("storage", () => restoreRatings()); // Another tab has changed the ratings.
  restoreRatings();
}

const loadPage = createLoader({
  load: () => getJson("model"),
  render: initializePage,
  errorContainer: getElement("errors"),
  failureMessage: "The page could not be loaded.",
});
loadPage();
