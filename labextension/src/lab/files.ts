/** Opening a .nbflight file from the file browser. */

import type { ILayoutRestorer, JupyterFrontEnd } from "@jupyterlab/application";
import { WidgetTracker } from "@jupyterlab/apputils";
import { ABCWidgetFactory, Base64ModelFactory, type DocumentRegistry, DocumentWidget } from "@jupyterlab/docregistry";
import { fileSource } from "../sources/server";
import { icon } from "./icon";
import { Panel } from "./panels";

const NAME = "nbflight";

/** The server extension reads the file, so JupyterLab need not download it too. */
class UnreadModelFactory extends Base64ModelFactory {
  override get name(): string {
    return NAME;
  }

  override get fileFormat() {
    return null;
  }
}

class RecordingFactory extends ABCWidgetFactory<DocumentWidget<Panel>> {
  protected createNewWidget(context: DocumentRegistry.Context): DocumentWidget<Panel> {
    const widget = new DocumentWidget({ context, content: new Panel(fileSource(context.localPath)) });
    widget.title.icon = icon;
    return widget;
  }
}

export function addFileType({ docRegistry }: JupyterFrontEnd, restorer: ILayoutRestorer | null): void {
  const tracker = new WidgetTracker<DocumentWidget<Panel>>({ namespace: "nbflight-files" });
  const fileTypes = [NAME];
  const factory = new RecordingFactory({
    name: NAME,
    modelName: NAME,
    fileTypes,
    defaultFor: fileTypes,
    readOnly: true,
  });
  factory.widgetCreated.connect((_, widget) => void tracker.add(widget));
  docRegistry.addFileType({
    name: NAME,
    displayName: "nbflight recording",
    extensions: [".nbflight"],
    fileFormat: "base64",
    icon,
  });
  docRegistry.addModelFactory(new UnreadModelFactory());
  docRegistry.addWidgetFactory(factory);
  void restorer?.restore(tracker, {
    command: "docmanager:open",
    args: ({ context }) => ({ path: context.path, factory: NAME }),
    name: ({ context }) => context.path,
  });
}
