// Not a module, so that it runs before the first paint and the other theme never flashes.

const chosenTheme = localStorage.getItem("ckptforge.theme");
if (chosenTheme) document.documentElement.dataset.theme = chosenTheme;

addEventListener("DOMContentLoaded", () => {
  document.getElementById("theme").onclick = () => {
    const { dataset } = document.documentElement;
    const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
    dataset.theme = (dataset.theme ?? system) === "dark" ? "light" : "dark";
    if (dataset.theme !== system) return localStorage.setItem("ckptforge.theme", dataset.theme);
    delete dataset.theme;
    localStorage.removeItem("ckptforge.theme");
  };
});
