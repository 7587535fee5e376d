//! Prints results, and with `RECORD=1` writes them between their markers in the docs.

use std::ops::Range;
use std::path::{Path, PathBuf};

const TARGETS: &str = "Targets";

fn docs() -> Option<PathBuf> {
    std::env::var_os("RECORD")
        .filter(|on| on == "1")
        .map(|_| Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../docs"))
}

/// The first row holds the headings.
pub fn table(rows: &[Vec<String>]) -> String {
    let line = |row: &Vec<String>| format!("| {} |\n", row.join(" | "));
    format!("{}|{}\n{}", line(&rows[0]), "---|".repeat(rows[0].len()), rows[1..].iter().map(line).collect::<String>())
}

/// Stores `svg`, and gives the Markdown that shows it on an area's page.
pub fn picture(title: &str, svg: &str) -> String {
    let Some(docs) = docs() else { return String::new() };
    let words: Vec<_> = title.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let file = format!("plots/{}.svg", words.join("-").to_lowercase());
    std::fs::create_dir_all(docs.join("performance/plots")).unwrap();
    std::fs::write(docs.join("performance").join(&file), svg).unwrap();
    format!("\n![{title}]({file})\n")
}

/// Prints `markdown`, and puts it between `<!-- measured: TITLE -->` and `<!-- end -->` on the page that has them.
pub fn record(title: &str, markdown: &str) {
    println!("\n{markdown}");
    let Some(docs) = docs() else { return };
    match page_of(&docs, title) {
        Some(page) => rewrite(&page, title, |_| markdown.into()),
        None => eprintln!("not recorded: no page under docs/performance has <!-- measured: {title} -->"),
    }
}

/// Prints a target's row, and puts it in the table of targets on the page of the table `title`.
pub fn record_target(title: &str, row: [String; 6]) {
    println!("{}", row.join(" | "));
    let Some(page) = docs().and_then(|docs| page_of(&docs, title)) else { return };
    rewrite(&page, TARGETS, |old| with_row(old, row.to_vec()));
}

/// Replaces the row with the same id, work and goal, or adds one among those of its id.
fn with_row(table: &str, new: Vec<String>) -> String {
    let cells = |line: &str| line[1..line.len() - 1].split('|').map(|cell| cell.trim().into()).collect();
    let mut rows: Vec<Vec<String>> = table.trim().lines().skip(2).map(cells).collect();
    match rows.iter_mut().find(|row| row[..2] == new[..2] && row[3] == new[3]) {
        Some(row) => *row = new,
        None => rows.push(new),
    }
    rows.sort_by_key(|row| row[0].trim_start_matches('P').parse().unwrap_or(u32::MAX));
    rows.insert(0, ["#", "Work", "Beside", "Target", "Lead (range)", "Result"].map(String::from).to_vec());
    self::table(&rows)
}

fn page_of(docs: &Path, title: &str) -> Option<PathBuf> {
    let mut pages = docs.join("performance").read_dir().unwrap().map(|page| page.unwrap().path());
    pages.find(|page| page.is_file() && block(&std::fs::read_to_string(page).unwrap(), title).is_some())
}

fn block(page: &str, title: &str) -> Option<Range<usize>> {
    let marker = format!("<!-- measured: {title} -->\n");
    let start = page.find(&marker)? + marker.len();
    Some(start..start + page[start..].find("<!-- end -->")?)
}

fn rewrite(page: &Path, title: &str, change: impl FnOnce(&str) -> String) {
    let mut text = std::fs::read_to_string(page).unwrap();
    let block = block(&text, title).unwrap_or_else(|| panic!("{} has no markers for {title}", page.display()));
    let new = change(&text[block.clone()]);
    text.replace_range(block, &format!("\n{}\n\n", new.trim()));
    std::fs::write(page, text).unwrap();
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rerun_replaces_its_own_row_and_rows_keep_the_order_of_their_ids() {
        let row = |id: &str, lead: &str| [id, "work", "", "2×", lead, "Met"].map(String::from).to_vec();
        let rows = [row("Storm", "1"), row("P10", "2"), row("P2", "3"), row("P10", "4")];
        let table = rows.into_iter().fold(String::new(), |table, row| with_row(&table, row));
        let expected = [
            "| P2 | work |  | 2× | 3 | Met |",
            "| P10 | work |  | 2× | 4 | Met |",
            "| Storm | work |  | 2× | 1 | Met |",
        ];
        assert_eq!(table.lines().skip(2).collect::<Vec<_>>(), expected);
        let other_goal = ["P2", "work", "", "100×", "5", "Met"].map(String::from).to_vec();
        assert_eq!(with_row(&table, other_goal).lines().filter(|row| row.starts_with("| P2 ")).count(), 2);
    }
}
