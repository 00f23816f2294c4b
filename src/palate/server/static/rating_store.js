// The user's ratings, on the current model's scale, with one level of undo.

import { readStoredRows, writeStoredRows } from "./rating_storage.js";

// Another model may later be served at this origin, with other items under the same ids.
// A rating is therefore keyed by id and title, and is used only if the model agrees on both.
const makeItemKey = ({ item, title }) => JSON.stringify([String(item), title ?? null]);

const toRequestRow = ({ item, rating }) => ({ item, rating });

// Dispatches "storageerror" when localStorage fails, and "change" when the ratings change. The `detail` of
// an edit has its `description`, and the `source` element if it was made on a card.
export class RatingStore extends EventTarget {
  // False until the stored ratings are matched. A list made before then would include rated items.
  isRestored = false;
  #scale;
  #rowsByKey = new Map();
  #undoRowsByKey = null;
  #matchedKeys = new Set();

  constructor(scale) {
    super();
    this.#scale = scale;
  }

  // `matchRows` resolves to those of the given rows that the server's model knows.
  async restoreRatings(matchRows) {
    this.#readStorage();
    const storedItems = [...this.#rowsByKey.values()].map(({ item }) => ({ item, rating: null }));
    const matchedRows = storedItems.length ? await matchRows(storedItems) : [];
    for (const row of matchedRows) this.#matchedKeys.add(makeItemKey(row));
    this.isRestored = true;
    this.dispatchEvent(new CustomEvent("change", { detail: {} }));
  }

  // Oldest first. A null rating marks an item as seen but not rated.
  get rows() {
    const matchedRows = [...this.#rowsByKey].filter(([key]) => this.#matchedKeys.has(key));
    return matchedRows.map(([, row]) => ({ item: row.item, title: row.title, rating: this.#convertRating(row) }));
  }

  get ratedRows() {
    return this.rows.filter(({ rating }) => rating !== null);
  }

  get requestRows() {
    return this.rows.map(toRequestRow);
  }

  get canUndo() {
    return this.#undoRowsByKey !== null;
  }

  getRating(row) {
    return this.#convertRating(this.#rowsByKey.get(makeItemKey(row)));
  }

  // `rows` are oldest first. With `edit.amendsPrevious`, one undo reverts both this edit and the previous one.
  addRatings(rows, edit) {
    if (!edit.amendsPrevious || !this.canUndo) this.#saveUndoState();
    for (const { item, title, rating } of rows) {
      const key = makeItemKey({ item, title });
      this.#matchedKeys.add(key);
      if (rating === null && this.#rowsByKey.has(key)) continue;
      this.#rowsByKey.delete(key); // A Map would otherwise keep the key's old position.
      this.#rowsByKey.set(key, { item, title, rating, scale: [this.#scale.min, this.#scale.max] });
    }
    this.#commitChange(edit);
  }

  removeRating(row, edit) {
    this.#saveUndoState();
    this.#rowsByKey.delete(makeItemKey(row));
    this.#commitChange(edit);
  }

  clearRatings(edit) {
    this.#saveUndoState();
    this.#rowsByKey.clear();
    this.#commitChange(edit);
  }

  undoEdit() {
    if (!this.canUndo) return;
    this.#rowsByKey = this.#undoRowsByKey;
    this.#undoRowsByKey = null;
    this.#commitChange({});
  }

  #convertRating(storedRow) {
    if (!Number.isFinite(storedRow?.rating)) return null;
    return this.#scale.convertRating(storedRow.rating, storedRow.scale);
  }

  #saveUndoState() {
    this.#undoRowsByKey = new Map(this.#rowsByKey);
  }

  #readStorage() {
    this.#undoRowsByKey = null; // An undo would also revert another tab's edits.
    try {
      const rows = readStoredRows([this.#scale.min, this.#scale.max]);
      this.#rowsByKey = new Map(rows.map((row) => [makeItemKey(row), row]));
    } catch {
      this.dispatchEvent(new Event("storageerror"));
    }
  }

  #commitChange(edit) {
    try {
      writeStoredRows([...this.#rowsByKey.values()]);
    } catch {
      this.dispatchEvent(new Event("storageerror"));
    }
    this.dispatchEvent(new CustomEvent("change", { detail: edit }));
  }
}
