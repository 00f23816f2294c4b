// The form above the recommendations. Each named field is also a parameter of the page's URL.

import { createElement, debounce, getElement } from "./dom.js";
import { getParameter, setParameters } from "./navigation.js";

const YEAR_PATTERN = /^[1-9]\d{3}$/;

// Shows a hint at an invalid field. Returns the API's `year` for the valid fields, or undefined.
function validateYears(firstYearInput, lastYearInput) {
  const inputs = [firstYearInput, lastYearInput];
  const years = inputs.map(({ value }) => value.trim().match(YEAR_PATTERN)?.[0] ?? "");
  const [firstYear, lastYear] = years;
  const isReversed = lastYear !== "" && firstYear > lastYear;
  const invalidInputs = inputs.filter(({ value }, index) => isReversed || value.trim() !== years[index]);
  for (const input of inputs) input.ariaInvalid = invalidInputs.includes(input);

  let hint = "";
  if (isReversed) hint = `${firstYear} is after ${lastYear}. Swap them to filter by year.`;
  else if (invalidInputs.length > 0) hint = "Type all four digits, such as 1990, to filter by this year.";
  getElement("year-hint").textContent = hint;
  return isReversed || !(firstYear || lastYear) ? undefined : `${firstYear}-${lastYear}`;
}

// Returns a function that gives the form's fields of a request to /recommend.
export function initializeFilters({ model, wording }, onChange) {
  const form = getElement("filters");
  const { genre: genreSelect, from: firstYearInput, to: lastYearInput } = form.elements;
  genreSelect.append(...model.genres.map((name) => createElement("option", { value: name }, name)));
  getElement("genre-label").textContent = wording.genreLabel;
  getElement("genre-filter").hidden = !model.genres.length;
  for (const label of form.querySelectorAll(".year")) label.hidden = !model.years;

  for (const field of form.elements) {
    if (!field.closest("[hidden]")) field.value = getParameter(field.name);
  }
  if (genreSelect.selectedIndex < 0) genreSelect.value = "";

  const debouncedChange = debounce(onChange);
  form.addEventListener("input", () => {
    setParameters(Object.fromEntries(new FormData(form)));
    debouncedChange.schedule();
  });
  form.addEventListener("submit", (event) => event.preventDefault());

  return () => ({
    genre: genreSelect.value ? [genreSelect.value] : undefined,
    year: validateYears(firstYearInput, lastYearInput),
  });
}
