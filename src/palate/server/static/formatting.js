// Formatting of counts and titles.

export const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// MovieLens stores "The Matrix (1999)" as "Matrix, The (1999)".
const moveArticleToFront = (title) => title.replace(/^([^(]+), (The|An?)(?= \(|$)/, "$2 $1");

export function getDisplayName({ item, title }) {
  if (title) return moveArticleToFront(title);
  return /^\d+$/.test(item) ? `Item ${item}` : item;
}

// Drops the year and the alternative titles, which follow in parentheses.
export const getShortName = (row) => getDisplayName(row).replace(/ \(.*\d{4}\)$/, "");
