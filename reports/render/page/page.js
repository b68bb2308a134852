// Renders the page from the URL, and changes the URL in response to the controls.
const DEFAULT_PAGE_SIZE = 60;
const THEME_KEY = "opconform-theme";
const VIEWS = {
  operators: {
    label: "Operators",
    noun: "operator",
    render: renderOperatorMatrix,
    hasLegend: true,
  },
  rules: { label: "Rules", noun: "rule", render: renderRuleMatrix, hasLegend: true, pageSize: 300 },
  failures: { label: "Failures", noun: "failure", render: renderFailureList },
  unchecked: { label: "Not checked", noun: "reason", render: renderOmissionList },
  notes: { label: "Notes" },
};
const rendered = { hash: null, query: null, failures: [], drawer: null, isTyping: false };

function navigate(hash, replacesEntry = false) {
  if (replacesEntry) location.replace(hash);
  else location.hash = hash;
  renderPage();
}

function renderPage() {
  if (rendered.hash === location.hash) return;
  rendered.hash = location.hash;
  currentRoute = readRoute();
  // A selection leaves the list as it is, with its scroll position and its focus.
  if (rendered.query !== formatQuery(currentRoute) && report.results.length) {
    rendered.query = formatQuery(currentRoute);
    const focusedId = document.activeElement?.id;
    renderFilters();
    renderView();
    if (focusedId) getElement(focusedId)?.focus({ preventScroll: true });
  }
  rendered.drawer = renderDrawer(rendered.failures);
}

function renderFilters() {
  const { elements } = getElement("filters");
  const statuses = Object.entries(STATUS_FILTERS).filter(
    ([, { needsOperators }]) => !needsOperators || report.operatorRows.length,
  );
  const optionsByName = {
    target: [["", "All targets"], ...report.targets.map(({ name }) => [name, name])],
    suite: [["", "All suites"], ...new Map(report.rules.map(({ suite }) => [suite, suite]))],
    status: [["", "Any status"], ...statuses.map(([id, { label }]) => [id, label])],
  };
  for (const [name, options] of Object.entries(optionsByName)) {
    const value = currentRoute[name];
    if (!options.some(([id]) => id === value))
      options.push([value, `${value} (not in this report)`]);
    elements[name].replaceChildren(...options.map(([id, label]) => new Option(label, id)));
    elements[name].value = value;
    elements[name].hidden = options.length <= 2 && !value;
    elements[name].classList.toggle("active", Boolean(value));
  }
  if (elements.q.value !== currentRoute.q) elements.q.value = currentRoute.q;
  getElement("clear").hidden = !FILTER_NAMES.some((name) => currentRoute[name]);
  getElement("clear").href = linkToView({ q: "", target: "", suite: "", status: "" });
}

function renderView() {
  const matches = applyFilters(currentRoute);
  const rankings = rankRows(matches.results, currentRoute.target);
  rendered.failures = rankFailures(matches.failures, rankings);
  const itemsByView = {
    operators: report.operatorRows.length
      ? rankings.filter(({ row }) => row.results[0].subject)
      : null,
    rules: report.ruleRows.size ? rankings.filter(({ row }) => !row.results[0].subject) : null,
    failures: rendered.failures,
    unchecked: currentRoute.view === "unchecked" ? collectOmissions(matches.results) : [],
    notes: [],
  };
  const viewIds = Object.keys(VIEWS).filter((id) => itemsByView[id]);
  // Without a choice, the first table that has a match is shown.
  const defaultId = ["operators", "rules"].find((id) => itemsByView[id]?.length) ?? viewIds[0];
  const viewId = viewIds.includes(currentRoute.view) ? currentRoute.view : defaultId;
  const renderTab = (id) =>
    createElement(
      "a",
      {
        id: `view:${id}`,
        href: linkToView({ view: id }),
        "aria-current": id === viewId ? "page" : null,
      },
      VIEWS[id].label,
      id !== "notes" &&
        id !== "unchecked" && [" ", createSmall(formatNumber(itemsByView[id].length))],
    );
  getElement("views").replaceChildren(...viewIds.map(renderTab));

  const { noun, render, hasLegend, pageSize = DEFAULT_PAGE_SIZE } = VIEWS[viewId];
  const allItems = itemsByView[viewId];
  const pageCount = Math.ceil(allItems.length / pageSize);
  const pageNumber = Math.max(Math.min(parseInt(currentRoute.page, 10) || 1, pageCount), 1);
  const items = allItems.slice((pageNumber - 1) * pageSize, pageNumber * pageSize);
  const isFiltered = !getElement("clear").hidden;
  getElement("notes").classList.toggle("selected", !render);
  for (const id of ["filters", "toolbar", "view"]) getElement(id).hidden = !render;
  renderGuidance(viewId === "unchecked" && pageNumber === 1);
  getElement("legend").hidden = !hasLegend || !items.length;
  getElement("count").textContent = formatCount(
    allItems.length,
    `${isFiltered ? "matching " : ""}${noun}`,
  );
  matches.resultSet = new Set(matches.results.filter(isOnPage(items)));
  const emptyText = isFiltered ? `No ${noun} matches the filters.` : "There is nothing to list.";
  const content = items.length
    ? render({ items, allItems }, matches)
    : createParagraph("panel empty-list", emptyText);
  getElement("view").replaceChildren(createElement("div", {}, content));
  queryAll(".pager").forEach((pager, index) => renderPager(pager, index, pageNumber, pageCount));
}

// The methods to add depend on the target alone, so the other filters hide them.
function renderGuidance(isSelected) {
  const { q, suite, status, target } = currentRoute;
  const items = queryAll("#guidance li");
  for (const item of items) item.hidden = Boolean(target) && item.dataset.target !== target;
  const isVisible = isSelected && !(q || suite || status) && items.some((item) => !item.hidden);
  getElement("guidance")?.toggleAttribute("hidden", !isVisible);
}

function isOnPage(items) {
  const rows = new Set(items.map(({ row }) => row));
  return ({ row }) => rows.has(row);
}

function renderPager(pager, pagerIndex, pageNumber, pageCount) {
  const renderStep = (label, number) => {
    const href = number >= 1 && number <= pageCount ? linkToView({ page: String(number) }) : null;
    return createElement("a", { id: `pager:${pagerIndex}:${label}`, href }, label);
  };
  pager.hidden = pageCount < 2;
  const position = createSmall(`page ${pageNumber} of ${formatNumber(pageCount)}`);
  pager.replaceChildren(
    renderStep("Previous", pageNumber - 1),
    position,
    renderStep("Next", pageNumber + 1),
  );
}

function handleFilterInput({ target }) {
  // The keystrokes of one search share a history entry.
  const isSearch = target.name === "q";
  navigate(linkToView({ [target.name]: target.value }), isSearch && rendered.isTyping);
  rendered.isTyping = isSearch;
}

function handleClick(event) {
  const { target } = event;
  if (target.dataset.copy) copyFromCard(target);
  if (target.id === "close" || target.id === "drawer") navigate(linkToSelection());
  const link = target.closest("a[href]");
  if (!link || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  const changesList = link.closest(".pager, .omission, #targets, #drawer");
  const previousQuery = rendered.query;
  event.preventDefault();
  rendered.isTyping = false;
  navigate(link.hash);
  if (changesList && rendered.query !== previousQuery) revealList();
}

function revealList() {
  const { top } = getElement("views").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) getElement("views").scrollIntoView();
}

function applyTheme(theme) {
  document.documentElement.style.colorScheme = theme ?? "";
  const isDark = theme ? theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  getElement("theme")?.setAttribute("aria-pressed", isDark);
}

// Storage is unavailable in a sandboxed frame. The theme then lasts until the page is closed.
function accessStorage(access) {
  try {
    return access(localStorage);
  } catch {
    return null;
  }
}

const applyStoredTheme = () => applyTheme(accessStorage((storage) => storage.getItem(THEME_KEY)));

function toggleTheme() {
  const theme = getElement("theme").ariaPressed === "true" ? "light" : "dark";
  accessStorage((storage) => storage.setItem(THEME_KEY, theme));
  applyTheme(theme);
}

function startPage() {
  applyStoredTheme();
  loadReport();
  getElement("static")?.remove();
  getElement("theme").addEventListener("click", toggleTheme);
  const filters = getElement("filters");
  filters?.addEventListener("input", handleFilterInput);
  filters?.addEventListener("submit", (event) => event.preventDefault());
  filters?.addEventListener("focusout", () => (rendered.isTyping = false));
  getElement("drawer").addEventListener("close", () => {
    if (currentRoute.selection.length && !getElement("drawer").open) navigate(linkToSelection());
  });
  document.addEventListener("click", handleClick);
  document.addEventListener("keydown", (event) => {
    if (event.key === "/" && filters && event.target !== filters.elements.q) {
      event.preventDefault();
      filters.elements.q.focus();
    }
  });
  document.addEventListener("pointerover", ({ target }) => {
    const layout = target.closest(".layout");
    const offset = target.closest("[data-offset]")?.dataset.offset;
    for (const slot of layout ? queryAll("[data-offset]", layout) : []) {
      slot.classList.toggle("highlighted", slot.dataset.offset === offset);
    }
  });
  addEventListener("hashchange", () => {
    if (rendered.hash !== location.hash) rendered.isTyping = false;
    renderPage();
  });
  renderPage();
}

document.documentElement.classList.add("scripted");
applyStoredTheme();
addEventListener("DOMContentLoaded", startPage);
