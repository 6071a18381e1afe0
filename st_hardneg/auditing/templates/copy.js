for (const button of document.querySelectorAll("[data-copies]")) {
  button.addEventListener("click", async () => {
    const source = getElement(button.dataset.copies);
    getSelection().selectAllChildren(source);
    // A notebook's iframe has no access to the Clipboard API, but may still copy its selection.
    const isCopied = document.execCommand("copy") || (await navigator.clipboard?.writeText(source.textContent).then(() => true, () => false));
    button.textContent = isCopied ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 2000);
  });
}
