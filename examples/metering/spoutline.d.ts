// Gives the type checker the module that `Page::client_script` serves at this path.
export * from "../../src/connector/push/spoutline.js";
