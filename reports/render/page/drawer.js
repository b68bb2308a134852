// The dialog that shows the selected failure, result, rule or operator.
const MAX_LISTED_OPERATORS = 30;
const MAX_EXPANDED_CONSTRAINTS = 10;
const IMPLEMENTATION_LABELS = {
  kernel: "The device has its own kernel.",
  composite: "It is composed of other operators.",
  fallback: "The backend's fallback runs it.",
  missing: "The device has no kernel for it.",
};
let cardBlocks = null;

const createParagraph = (className, ...children) =>
  createElement("p", { class: className }, children);
const createBlock = (heading, ...children) =>
  createElement("section", { class: "panel block" }, createElement("h3", {}, heading), children);

const decodeCardBlock = memoize((blockIndex) => {
  cardBlocks ??= getElement("cards").textContent.split("\n");
  const bytes = Uint8Array.from(atob(cardBlocks[blockIndex]), (char) => char.charCodeAt(0));
  const stream = new Response(bytes).body.pipeThrough(new DecompressionStream("deflate"));
  return new Response(stream).json();
});

// Returns a placeholder, which `loadCard` replaces.
const renderCard = ({ cardIndex }) => createElement("template", { "data-index": cardIndex });

async function loadCard(template) {
  const failure = report.failures[template.dataset.index];
  const blockSize = Number(getElement("cards").dataset.blockSize);
  const block = await decodeCardBlock(Math.floor(failure.cardIndex / blockSize));
  // The renderer has escaped all text in a card.
  template.innerHTML = block[failure.cardIndex % blockSize];
  const card = template.content.firstElementChild;
  const query = formatQuery(currentRoute);
  for (const link of query ? queryAll("a", card) : []) {
    link.setAttribute("href", `${link.getAttribute("href")}?${query}`);
  }
  const related = failure.cause
    ? report.failures.filter((other) => hasSameCause(failure, other))
    : [];
  if (related.length) {
    const links = related.map((other) =>
      createLink(linkToFailure(other), createCode(getTitle(other.result))),
    );
    const summary = createElement(
      "summary",
      {},
      `${formatCount(links.length, "other failure")} with this cause`,
    );
    card
      .querySelector("details")
      .before(createElement("details", {}, summary, createSmall(joinNodes(links))));
  }
  template.replaceWith(card);
}

const hasSameCause = (failure, other) =>
  other !== failure &&
  other.cause === failure.cause &&
  other.result.target === failure.result.target;

function renderCards(results) {
  const failures = results.flatMap((result) => result.failures);
  return rankFailures(failures, rankRows(results)).map(renderCard);
}

function renderCounts(label, items) {
  const renderPair = ([text, count]) =>
    createElement(
      "li",
      {},
      createElement("b", {}, formatNumber(count)),
      createElement("span", {}, renderCodeSpans(text)),
    );
  return (
    items.length > 0 && [
      createParagraph("label", label),
      createElement("ul", { class: "counts" }, readPairs(items).map(renderPair)),
    ]
  );
}

// A row of a list of results. `name` tells it from the other rows.
function renderResultRow(result, name, isDetailed = false) {
  const { stateId, label, cases } = describeResult(result);
  const knownCount = stateId === "known" ? 0 : sumBy(result.failures, ({ isKnown }) => isKnown);
  const facts = [
    knownCount && formatCount(knownCount, "known failure"),
    cases,
    isDetailed && result.caseCount && `${result.seconds.toFixed(2)} s`,
    result.mendedCount && `${formatCount(result.mendedCount, "stored failure")} mended`,
  ];
  const explanation = [
    result.state.isFailing && !result.failures.length && result.state.description,
    result.reason,
  ];
  return createElement(
    "div",
    { class: "result" },
    createLink(linkToResult(result), createCode(name)),
    createElement(
      "div",
      {},
      createBadge(stateId, label),
      " ",
      createSmall(facts.filter(Boolean).join(" · ")),
      createParagraph("reason", renderCodeSpans(explanation.filter(Boolean).join(": "))),
      renderCounts("Discarded cases", result.discarded),
      isDetailed && renderCounts("Passing cases reached", result.reached),
    ),
  );
}

const renderStatement = (rule) => createParagraph("statement", renderCodeSpans(rule.statement));
const sortResults = (results) => results.toSorted((a, b) => a.state.rank - b.state.rank);

function renderResult(result) {
  const { subject, target, rule } = result;
  const link = subject
    ? createLink(
        linkToSelection(subject, target.name),
        "All rules and constraints of ",
        createCode(subject),
      )
    : result.row.results.length > 1 &&
      createLink(linkToSelection(rule.id), "This rule on all targets");
  const statement = !result.failures.length && renderStatement(rule);
  return [
    renderCards([result]),
    createBlock("Result", statement, renderResultRow(result, target.label, true), link),
  ];
}

function renderRule(results) {
  const [{ rule, subject }] = results;
  const sorted = sortResults(results);
  const listed = subject ? sorted.slice(0, MAX_LISTED_OPERATORS) : sorted;
  const rows = listed.map((result) =>
    renderResultRow(result, result.subject || result.target.label),
  );
  const link = createLink(
    linkToView({ view: "operators", q: rule.id, status: "" }),
    `All ${formatCount(results.length, "operator")}`,
  );
  return [
    createBlock("Results", renderStatement(rule), rows, listed.length < results.length && link),
    !subject && renderCards(results),
  ];
}

function renderOperator({ name, results }) {
  const search = results.find(({ rule }) => rule.id === "ops.survives");
  const reached = new Map(readPairs(search?.reached ?? []));
  const statistics = [
    [reached.get("accepted"), "accepted calls"],
    [reached.get("refused"), "rejected calls"],
    [sumBy(results, ({ caseCount }) => caseCount), "checked cases"],
    [sumBy(results, countDiscards), "discarded cases"],
  ].filter(([count]) => count !== undefined);
  const constraints = new Map(results.flatMap((result) => readPairs(result.constraints)));
  const renderConstraint = ([text, evidence]) =>
    createElement(
      "li",
      {},
      createCode(text),
      createSmall(renderCodeSpans(report.strings[evidence])),
    );
  const isBrief =
    constraints.size <= MAX_EXPANDED_CONSTRAINTS ||
    !results.some(({ failures }) => failures.length);
  const implementation = IMPLEMENTATION_LABELS[results[0].target.implementations[name]];
  return [
    createElement(
      "ul",
      { class: "panel statistics" },
      statistics.map(([count, label]) =>
        createElement(
          "li",
          {},
          createElement("b", {}, formatNumber(count)),
          " ",
          createSmall(label),
        ),
      ),
    ),
    implementation && createParagraph("statement", implementation),
    constraints.size > 0 &&
      createElement(
        "details",
        { class: "panel block", open: isBrief ? "" : null },
        createElement(
          "summary",
          {},
          `${formatCount(constraints.size, "constraint")} on valid calls`,
        ),
        createElement("ul", { class: "constraints" }, [...constraints].map(renderConstraint)),
      ),
    renderCards(results),
    createBlock(
      "Rules",
      sortResults(results).map((result) => renderResultRow(result, result.rule.id)),
    ),
  ];
}

function renderStaleNotice(text, name) {
  const filters = { q: name, target: "", suite: "", status: "", view: "" };
  return createElement(
    "p",
    { class: "notice", role: "alert" },
    text,
    " ",
    name && createLink(linkToView(filters), "Search for it"),
  );
}

// Returns the title and the content for `selection`, and its failure if it selects one.
function resolveSelection([name, targetName, digest]) {
  const isOnTarget = ({ target }) => !targetName || target.name === targetName;
  const title = [createCode(name), targetName && createSmall(` on ${targetName}`)];
  const operators = report.operatorRows.filter(
    (row) => row.name === name && isOnTarget(row.results[0]),
  );
  if (operators.length) return { title, content: operators.map(renderOperator) };
  const hasName = ({ rule, subject }) =>
    name === rule.id || (subject && name.endsWith(subject) && name === `${rule.id} ${subject}`);
  const results = report.results.filter((result) => isOnTarget(result) && hasName(result));
  if (!results.length) {
    const text = `The link is stale: this report has no ${name}${targetName ? ` on ${targetName}` : ""}.`;
    return { title, content: renderStaleNotice(text, name) };
  }
  const [result] = results;
  if (results.length > 1 || getTitle(result) !== name)
    return { title, content: renderRule(results) };
  if (!digest) return { title, content: renderResult(result) };
  const failure = result.failures.find((candidate) => candidate.digest === digest);
  if (failure) return { title, content: renderCard(failure), failure };
  const text =
    "The link is stale: that failure is not in this report. It was mended, or this run did not find it. This is the rule's result now.";
  return { title, content: [renderStaleNotice(text), renderResult(result)] };
}

// The arrows step through `failures`, which are those that pass the filters.
async function renderDrawer(failures) {
  const drawer = getElement("drawer");
  if (!currentRoute.selection.length) return drawer.close();
  const route = currentRoute;
  const { title, content, failure } = resolveSelection(route.selection);
  const body = createElement("div", {}, content);
  await Promise.all(queryAll("template", body).map(loadCard));
  if (route !== currentRoute) return;
  getElement("drawer-title").replaceChildren(createElement("span", {}, title));
  getElement("drawer-body").replaceChildren(body);
  const index = failures.indexOf(failure);
  getElement("stepper").hidden = index < 0;
  getElement("position").textContent =
    `${formatNumber(index + 1)} of ${formatNumber(failures.length)}`;
  for (const [id, neighbour] of [
    ["previous", failures[index - 1]],
    ["next", failures[index + 1]],
  ]) {
    getElement(id).ariaDisabled = !neighbour;
    getElement(id).onclick = () => neighbour && navigate(linkToFailure(neighbour), true);
  }
  if (!drawer.open) drawer.showModal();
  drawer.scrollTop = 0;
  if (index < 0 || !getElement("stepper").contains(document.activeElement))
    getElement("drawer-title").focus();
}

async function copyFromCard(button) {
  const isLink = button.dataset.copy === "link";
  const text = isLink
    ? location.href.split("#")[0] + button.dataset.link
    : `${button.closest("article").querySelector(".reproducer").textContent}\n`;
  let isCopied = true;
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // The Clipboard API is unavailable over plain HTTP.
    const field = createElement("textarea", { class: "visually-hidden" }, text);
    button.after(field);
    field.select();
    isCopied = document.execCommand("copy");
    field.remove();
    button.focus();
  }
  button.dataset.outcome = isCopied ? "Copied" : "Cannot copy";
  getElement("announcement").textContent = button.dataset.outcome;
  setTimeout(() => {
    delete button.dataset.outcome;
    getElement("announcement").textContent = "";
  }, 1500);
}
