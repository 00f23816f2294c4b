// Ratings in localStorage: rows of `item`, `title`, `rating` and the `scale` of that rating, oldest first.

const STORAGE_KEY = "palate ratings";
// Earlier releases stored one list per scale, with the scale in its key.
const PER_SCALE_KEY_PATTERN = /^palate ratings (\S+) to (\S+)$/;

const listPerScaleKeys = () => Object.keys(localStorage).filter((key) => PER_SCALE_KEY_PATTERN.test(key));

function readRows(key) {
  const text = localStorage.getItem(key) ?? "[]";
  try {
    return JSON.parse(text).filter((row) => row?.item !== undefined);
  } catch {
    return []; // One corrupt value must not hide the other keys' ratings.
  }
}

// If an item occurs twice, its last row applies. Of the per-scale lists, that of `currentScale` is last.
export function readStoredRows(currentScale) {
  const currentKey = `${STORAGE_KEY} ${currentScale.join(" to ")}`;
  const keys = listPerScaleKeys().sort((a, b) => Number(a === currentKey) - Number(b === currentKey));
  const migratedRows = keys.flatMap((key) => {
    const scale = key.match(PER_SCALE_KEY_PATTERN).slice(1).map(Number);
    return readRows(key).map((row) => ({ ...row, scale }));
  });
  return [...readRows(STORAGE_KEY), ...migratedRows];
}

export function writeStoredRows(rows) {
  localStorage.setItem(STORAGE_KEY, JSON.stringify(rows));
  for (const key of listPerScaleKeys()) localStorage.removeItem(key);
}
