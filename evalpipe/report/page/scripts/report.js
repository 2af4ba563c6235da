// Starts report.html.

import { data } from "evalpipe/dom";
import { embeddedSource } from "evalpipe/embedded";
import { showRows } from "evalpipe/list";

showRows(await embeddedSource(data.embedded));
