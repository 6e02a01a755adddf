// Starts the parts of the page.
import { startChat } from "./chat.js";
import { startMonitor } from "./monitor.js";
import { loadModels, startSettings } from "./settings.js";

startSettings();
startChat();
startMonitor(loadModels);
