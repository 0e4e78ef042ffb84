// Columns with one entry per cell. A column of settings holds its distinct values, and each cell's index into them.
async function decodeCells() {
  const text = atob(document.getElementById("cells").textContent);
  const bytes = new Uint8Array(text.length).map((_, index) => text.charCodeAt(index));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate"))).json();
}

const decodedCells = decodeCells();

// Strings become text nodes, so a name is never parsed as markup.
function createElement(tag, ...children) {
  const element = document.createElement(tag);
  element.append(...children);
  return element;
}

function createDefinitionList(pairs) {
  return createElement("dl", ...pairs.flatMap(([name, value]) => [createElement("dt", name), createElement("dd", value)]));
}

function createCellDetails(cells, index) {
  const problem = createElement("p", cells.problems[index]);
  problem.className = "problem";
  const summary = createElement("summary", cells.titles[index]);
  const details = createElement("details", summary, problem, createElement("pre", cells.commands[index]));
  // A mean can have thousands of cells, so the lists are created when a cell is first opened.
  const appendLists = () => {
    const titles = cells.metricTitles[cells.tasks[index]];
    const metrics = cells.metrics[index].map((value, position) => [titles[position], value]);
    const settings = cells.settings.flatMap((column) => column.values[column.indices[index]]);
    details.append(createDefinitionList(metrics), createDefinitionList(settings));
  };
  summary.addEventListener("click", appendLists, { once: true });
  return details;
}

// Convert text such as "1–3, 5" to its numbers.
function expandRanges(text) {
  return text.split(",").flatMap((range) => {
    const [first, last = first] = range.split("–").map(Number);
    return Array.from({ length: last - first + 1 }, (_, offset) => first + offset);
  });
}

async function openDetails(button) {
  const cells = await decodedCells;
  const cellDetails = expandRanges(button.dataset.cells).map((index) => createCellDetails(cells, index));
  const count = cellDetails.length === 1 ? "1 cell" : `${cellDetails.length} cells`;
  const method = button.closest("tr").cells[0].textContent;
  document.getElementById("dialog-title").textContent = `${method}: ${button.textContent}, from ${count}`;
  document.getElementById("details").replaceChildren(...cellDetails);
  document.querySelector("dialog").showModal();
  if (cellDetails.length === 1) cellDetails[0].firstChild.click();
}

function sortRows(header) {
  const column = header.cellIndex;
  const body = header.closest("table").tBodies[0];
  const rows = [...body.rows];
  const getValue = (row) => Number(row.cells[column].dataset.value);
  // The first click puts the best value on top, whether it is the highest or the lowest.
  const getValues = (selector) => rows.filter((row) => row.cells[column].matches(selector)).map(getValue);
  const lowerIsBetter = column === 0 || Math.min(...getValues(".best")) < Math.max(...getValues("[data-status=ok]:not(.best)"));
  const ascending = header.ariaSort ? header.ariaSort === "descending" : lowerIsBetter;
  const sign = ascending ? 1 : -1;
  rows.sort((a, b) =>
    column === 0
      ? sign * a.cells[0].textContent.localeCompare(b.cells[0].textContent)
      : isNaN(getValue(a)) - isNaN(getValue(b)) || sign * (getValue(a) - getValue(b)) || 0,
  );
  for (const other of header.parentElement.cells) other.ariaSort = null;
  header.ariaSort = ascending ? "ascending" : "descending";
  body.append(...rows);
}

function applyFilters() {
  const queries = document.getElementById("methods").value.toLowerCase().split(",").map((name) => name.trim()).filter(Boolean);
  for (const row of document.querySelectorAll(".results tbody tr")) {
    const label = row.cells[0].textContent.toLowerCase();
    row.hidden = queries.length > 0 && !queries.some((name) => label.includes(name));
  }
  const setting = document.getElementById("setting").value;
  document.querySelectorAll("section").forEach((section, index) => {
    section.hidden = setting !== "" && Number(setting) !== index;
  });
}

document.querySelector("header").addEventListener("input", applyFilters);
document.querySelector("main").addEventListener("click", ({ target }) => {
  if (target.matches("[data-cells]")) openDetails(target);
  else if (target.matches("thead button")) sortRows(target.parentElement);
});
