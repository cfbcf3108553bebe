// Fills the frontier's own page, and draws it again when the colour scheme changes.

showConditions();
const drawFrontier = frontierSection(document.getElementById("frontier"));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", drawFrontier);
drawFrontier();
