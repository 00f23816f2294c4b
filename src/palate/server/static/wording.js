// The labels that depend on what the model's items are.

export function selectWording({ item_type: itemType, titles: hasTitles }) {
  const keyColumn = hasTitles ? "title" : "item";
  const genericWording = {
    itemNoun: "item",
    searchLabel: hasTitles ? "Search by name or id" : "Search by id",
    importSources: `a table with the columns ${keyColumn} and rating`,
    genreLabel: "Category",
    onboardingLabel: "Popular",
    showsIds: true,
  };
  const importSources = { film: "Letterboxd or IMDb", book: "Goodreads" }[itemType];
  if (!importSources) return genericWording;
  return {
    itemNoun: itemType,
    searchLabel: hasTitles ? "Search for a title" : genericWording.searchLabel,
    importSources,
    genreLabel: "Genre",
    onboardingLabel: "Well known",
    showsIds: false,
  };
}
