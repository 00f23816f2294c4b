// The visitor's session, for a model of events. It has the interface of `RatingStore` that the panels use.

const STORAGE_KEY = "palate session";

// Dispatches "storageerror" when localStorage fails, and "change" when the session changes.
export class SessionStore extends EventTarget {
  isRestored = false;
  // Oldest first, with `item` and `title`.
  rows = [];
  #undoRows = null;

  // Another model may have other items under the same ids, so a row is kept only if its title agrees too.
  async restoreRows(matchRows) {
    const storedRows = this.#readStorage();
    const matchedRows = storedRows.length ? await matchRows(storedRows.map(({ item }) => ({ item, rating: null }))) : [];
    const titleByItem = new Map(matchedRows.map(({ item, title }) => [item, title]));
    this.rows = storedRows.filter(({ item, title }) => titleByItem.get(item) === title);
    this.#undoRows = null;
    this.isRestored = true;
    this.dispatchEvent(new CustomEvent("change", { detail: {} }));
  }

  get activeRows() {
    return this.rows;
  }

  get requestFields() {
    return { history: this.rows.map(({ item }) => item) };
  }

  hasItem({ item }) {
    return this.rows.some((row) => row.item === item);
  }

  addItem({ item, title }, edit) {
    this.#commitChange([...this.rows, { item, title }], edit);
  }

  removeItem({ item }, edit) {
    const remainingRows = this.rows.filter((row) => row.item !== item);
    this.#commitChange(remainingRows, edit);
  }

  clearRows(edit) {
    this.#commitChange([], edit);
  }

  undoEdit() {
    if (!this.#undoRows) return;
    this.#commitChange(this.#undoRows, {});
    this.#undoRows = null;
  }

  #readStorage() {
    try {
      return JSON.parse(localStorage.getItem(STORAGE_KEY) ?? "[]").filter((row) => row?.item);
    } catch {
      return [];
    }
  }

  #commitChange(rows, edit) {
    if (!this.isRestored) return; // Writing now would discard the stored session.
    this.#undoRows = this.rows;
    this.rows = rows;
    try {
      localStorage.setItem(STORAGE_KEY, JSON.stringify(rows));
    } catch {
      this.dispatchEvent(new Event("storageerror"));
    }
    this.dispatchEvent(new CustomEvent("change", { detail: edit }));
  }
}
