// The import of a site's export or a typed file, by the file input or by drag and drop.

import { uploadExport } from "./api.js";
import { createElement, getElement } from "./dom.js";
import { formatCount, getDisplayName } from "./formatting.js";
import { describeImportError } from "./import_errors.js";
import { formatRating } from "./rating_scale.js";

export function showImportStatus(...nodes) {
  getElement("import-status").replaceChildren(...nodes);
}

function renderDetails(summary, lines) {
  if (lines.length === 0) return "";
  const list = createElement("ul", {}, ...lines.map((line) => createElement("li", {}, line)));
  return createElement("details", {}, createElement("summary", {}, summary), list);
}

const describeUnmatchedRow = ({ title, year, reason }) => `${title ?? "No title"}${year ? ` (${year})` : ""}: ${reason}`;

export function initializeFileImport(context, onImport) {
  const { model, wording, ratingStore } = context;
  let lastImportEdit;

  function describeReplacements(rows) {
    return rows.flatMap((row) => {
      const oldRating = ratingStore.getRating(row);
      if (row.rating === null || oldRating === null || formatRating(oldRating) === formatRating(row.rating)) return [];
      return [`${getDisplayName(row)}: ${formatRating(oldRating)} became ${formatRating(row.rating)}`];
    });
  }

  function applyImport(file, { matched, unmatched, summary }) {
    const replacements = describeReplacements(matched);
    if (matched.length > 0) {
      lastImportEdit = { description: `Imported ${file.name}` };
      ratingStore.addRatings(matched, lastImportEdit);
      onImport();
    }
    showImportStatus(
      summary,
      renderDetails(`The file replaced ${formatCount(replacements.length, "earlier rating")}`, replacements),
      renderDetails("What was left out", unmatched.map(describeUnmatchedRow)),
    );
  }

  async function importFile(file) {
    if (file.size > model.limits.body) {
      showImportStatus(`${file.name} is larger than ${model.limits.body >> 20} MB. Choose a file of only your ratings.`);
      return;
    }
    showImportStatus(`Reading ${file.name}…`);
    try {
      applyImport(file, await uploadExport(file));
    } catch (error) {
      showImportStatus(`${file.name} was not imported. ${describeImportError(error, file, context)}`);
    }
  }

  // The summary no longer holds once the import is undone or the ratings are cleared.
  ratingStore.addEventListener("change", ({ detail }) => {
    if (!lastImportEdit || detail === lastImportEdit || detail.source) return;
    lastImportEdit = undefined;
    showImportStatus();
  });
  getElement("import-sources").textContent = `from ${wording.importSources}`;
  getElement("upload").addEventListener("change", async ({ target }) => {
    const files = [...target.files];
    target.value = "";
    for (const file of files) await importFile(file);
  });
  for (const eventType of ["dragover", "dragleave", "drop"]) {
    addEventListener(eventType, async (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault();
      document.body.classList.toggle("drag-over", eventType === "dragover");
      if (eventType !== "drop") return;
      for (const file of [...event.dataTransfer.files]) await importFile(file);
    });
  }
}
