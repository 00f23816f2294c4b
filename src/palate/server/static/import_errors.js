// Rewords the errors of /import, whose advice is for programmers, for a visitor who has only the page.

// Such as `scale`, "encoding": "cp1252" or --only.
const API_OPTION_PATTERN = /`|"\w+": |\s--\w/;
const NON_TABLE_MEDIA_TYPE_PATTERN = /^(image|audio|video)\/|^application\/pdf$/;

export function describeImportError(error, file, { scale, wording }) {
  if (error.status !== 422) return `${error.message} Try the import again.`;
  const formatAdvice = `Choose a file from ${wording.importSources}.`;
  if (NON_TABLE_MEDIA_TYPE_PATTERN.test(file.type)) return `It is not a table of ratings. ${formatAdvice}`;
  if (/is not \S+ text/.test(error.message)) {
    return "Its text cannot be read. Open it in a spreadsheet, save it as “CSV UTF-8”, and import that.";
  }
  if (error.message.includes("looks like a watchlist")) {
    return "It is a watchlist, with no ratings. Choose the export's ratings file, or its whole ZIP file.";
  }
  const sentences = error.message.replace(/^the upload, line/i, "Line").split(/(?<=\.) (?=[A-Z])/);
  const keptSentences = sentences.filter((sentence) => !API_OPTION_PATTERN.test(sentence));
  const cause = keptSentences.join(" ");
  if (cause.includes("outside the scale")) return `${cause} Change the file's ratings to ${scale}, and import it again.`;
  if (keptSentences.length === sentences.length) return cause;
  return cause ? `${cause} Correct the file, and import it again.` : formatAdvice;
}
