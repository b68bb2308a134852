"use strict";
// Helpers that build elements. Text from a report only ever becomes a text node or an attribute.
const getElement = (id) => document.getElementById(id);
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const numberFormat = new Intl.NumberFormat("en");
const formatNumber = (number) => numberFormat.format(number);
const formatCount = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;
const sumBy = (items, getNumber) => items.reduce((sum, item) => sum + getNumber(item), 0);

// `children` may be nested in arrays. Those that are falsy are left out.
function createElement(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== null) element.setAttribute(name, value);
  }
  for (const child of children.flat(Infinity)) if (child) element.append(child);
  return element;
}

const createCode = (text) => createElement("code", {}, text);
const createSmall = (...children) => createElement("small", {}, children);
const createLink = (href, ...children) => createElement("a", { href }, children);

function renderCodeSpans(text) {
  const parts = text.split(/(?<!`)`([^`\n]+)`(?!`)/);
  return parts.map((part, index) => (index % 2 ? createCode(part) : part));
}

function joinNodes(nodes, separator = ", ") {
  return nodes.map((node, index) => [index ? separator : "", node]);
}

// Renders `items` with a heading before each run of those that have the same `getGroup`.
function renderGroups(items, getGroup, renderGroup) {
  return [...Map.groupBy(items, getGroup)].map(([group, members]) => renderGroup(group, members));
}
