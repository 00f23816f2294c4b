const readEmbeddedJson = (id) => JSON.parse(document.getElementById(id).textContent);

// Item search

const MAX_RESULT_COUNT = 10;
const MAX_UNWRAPPED_LENGTH = 20;
// Each row is an optional title, the id, then formatted numbers. Rows are in descending order of popularity.
const { rows, idColumnIndex } = readEmbeddedJson("search-data");
const ARTICLE_PATTERN = /^(the|an?)\s+|,\s*(the|an?|l[ae]s?|el|il|der|die|das)$/i;
let searchKeys;

function tokenizeText(text) {
  const normalized = text.normalize("NFKD").replace(/[\p{M}'’]/gu, "").toLowerCase();
  return normalized.split(/[^\p{L}\p{N}]+/u).filter(Boolean);
}

const compactText = (text) => tokenizeText(text).join("");

function makeSearchKeys(title) {
  const baseTitle = title.replace(/(?<=\S)\s*\(.*\)\s*$/, ""); // Without its year and alternative titles.
  return {
    spaced: ` ${tokenizeText(title).join(" ")} `,
    compact: compactText(title),
    compactBase: compactText(baseTitle),
    withoutArticle: compactText(baseTitle.replace(ARTICLE_PATTERN, "")),
  };
}

function findMatchingRows(query) {
  const trimmedQuery = query.trim();
  if (!trimmedQuery) return rows;
  const tokens = tokenizeText(query);
  const compactQuery = tokens.join("");
  const queryWithoutArticle = compactText(trimmedQuery.replace(ARTICLE_PATTERN, ""));
  searchKeys ??= rows.map((row) => makeSearchKeys(row[0]));
  // In descending order of precedence. A query of only punctuation has no tokens.
  const predicates = [(row) => row[0] === trimmedQuery, (row) => row[idColumnIndex] === trimmedQuery];
  if (tokens.length) {
    predicates.splice(1, 0,
      (row, keys) => keys.compactBase === compactQuery || keys.compact === compactQuery,
      (row, keys) => keys.withoutArticle === queryWithoutArticle,
    );
    predicates.push(
      (row, keys) => tokens.every((token) => keys.spaced.includes(` ${token} `)),
      (row, keys) => tokens.every((token) => keys.compact.includes(token)),
      (row) => row[idColumnIndex].toLowerCase().includes(trimmedQuery.toLowerCase()),
    );
  }
  const matchesByPredicate = predicates.map(() => []);
  rows.forEach((row, index) => {
    const predicateIndex = predicates.findIndex((isMatch) => isMatch(row, searchKeys[index]));
    matchesByPredicate[predicateIndex]?.push(row);
  });
  return matchesByPredicate.flat();
}

function appendResultRow(tableBody, row) {
  const tableRow = tableBody.insertRow();
  row.forEach((value, columnIndex) => {
    const cell = tableRow.insertCell();
    cell.textContent = value;
    if (columnIndex > idColumnIndex) cell.className = "numeric";
    else cell.classList.toggle("wrapped", value.length > MAX_UNWRAPPED_LENGTH);
  });
}

function formatMatchCount(matchCount) {
  const countText = matchCount.toLocaleString("en");
  if (matchCount > MAX_RESULT_COUNT) return `The first ${MAX_RESULT_COUNT} of ${countText} items.`;
  return `${countText} ${matchCount === 1 ? "item" : "items"} found.`;
}

function renderSearchResults(query) {
  const matches = findMatchingRows(query);
  const tableBody = document.getElementById("search-results");
  tableBody.replaceChildren();
  for (const row of matches.slice(0, MAX_RESULT_COUNT)) appendResultRow(tableBody, row);
  document.getElementById("search-status").textContent = formatMatchCount(matches.length);
}

const searchInput = document.getElementById("search");
searchInput.addEventListener("input", () => renderSearchResults(searchInput.value));
renderSearchResults(searchInput.value);

// Printing expands the collapsed tables, but not the data table of each chart.

addEventListener("beforeprint", () => {
  const collapsedElements = document.querySelectorAll(".collapsed details:not([open])");
  const setExpanded = (isExpanded) => {
    for (const element of collapsedElements) element.open = isExpanded;
  };
  setExpanded(true);
  addEventListener("afterprint", () => setExpanded(false), { once: true });
});

// Charts

const YIELD_INTERVAL_MS = 150;
const RESIZE_DEBOUNCE_MS = 200;
const MAX_POINTER_DISTANCE_PIXELS = 16;
const chartSpecs = readEmbeddedJson("chart-specs");
const viewByContainer = new Map();

// Returns the scene item of the nearest point, so that a small or covered point is reachable too.
function findNearestPoint(container, event) {
  let nearestItem;
  let minDistance = MAX_POINTER_DISTANCE_PIXELS;
  for (const point of container.querySelectorAll(".mark-symbol.role-mark > path")) {
    const { x, y, width, height } = point.getBoundingClientRect();
    const distance = Math.hypot(x + width / 2 - event.clientX, y + height / 2 - event.clientY);
    if (distance < minDistance && point.__data__.tooltip) {
      nearestItem = point.__data__;
      minDistance = distance;
    }
  }
  return nearestItem;
}

// Vega's own handler needs a hover, which a touch screen lacks.
function attachTooltip(container, view) {
  const showTooltip = (event, item) => view.tooltip()(null, event, item, item?.tooltip);
  container.onpointermove = (event) => showTooltip(event, findNearestPoint(container, event) ?? event.target.__data__);
  container.onclick = container.onpointermove;
  container.onpointerleave = (event) => showTooltip(event, undefined);
}

// Printing does not wait for timers, but promise callbacks run before it lays out the page.
const printRequest = new Promise((resolve) => addEventListener("beforeprint", resolve));

// Lets the page scroll while charts are rendered. Once printing is requested, it no longer waits.
const yieldToEventLoop = () => Promise.race([printRequest, new Promise((resolve) => setTimeout(resolve))]);

async function renderCharts() {
  // Reading a width between two renders would force a reflow each time.
  const containerWidths = [...document.querySelectorAll(".chart")].map((container) => [container, container.clientWidth]);
  let nextYieldTime = performance.now();
  for (const [container, width] of containerWidths) {
    const previousView = viewByContainer.get(container);
    if (!width || previousView?.width === width) continue;
    previousView?.finalize();
    const spec = { ...chartSpecs[container.dataset.chart], width };
    const { view, finalize } = await vegaEmbed(container, spec, { renderer: "svg", actions: false, config: { aria: false } });
    attachTooltip(container, view);
    viewByContainer.set(container, { width, finalize });
    if (performance.now() > nextYieldTime) {
      await yieldToEventLoop();
      nextYieldTime = performance.now() + YIELD_INTERVAL_MS;
    }
  }
  document.body.dataset.drawn ??= Math.round(performance.now());
}

let pendingRender = renderCharts();
let resizeTimer;
addEventListener("resize", () => {
  clearTimeout(resizeTimer);
  resizeTimer = setTimeout(() => {
    pendingRender = pendingRender.then(renderCharts);
  }, RESIZE_DEBOUNCE_MS);
});
