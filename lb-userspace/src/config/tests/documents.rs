use std::{fs, path::Path};

use super::*;

/// Whole configs are checked as they stand, and blocks of pools as if they named an interface.
#[test]
fn every_config_in_the_docs_is_valid() {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let entries = [root.join("docs"), root].into_iter().flat_map(|dir| fs::read_dir(dir).unwrap());
    let pages = entries.map(|entry| entry.unwrap().path());
    let mut whole = 0;
    for page in pages.filter(|path| path.extension().is_some_and(|it| it == "md")) {
        let text = fs::read_to_string(&page).unwrap();
        for rest in text.split("```toml").skip(1) {
            let block = rest.split("```").next().unwrap();
            let table: toml::Table =
                block.parse().unwrap_or_else(|error| panic!("{page:?}: {error}"));
            let name = format!("a block in {page:?}");
            let has_tier = ["http", "dns"].iter().any(|tier| table.contains_key(*tier));
            if table.get("node").is_some_and(|node| node.get("interfaces").is_some())
                || has_tier && table.contains_key("pool")
            {
                parse(&name, block).unwrap_or_else(|error| panic!("{error}"));
                whole += 1;
            } else if table.keys().eq(["pool"]) {
                parse(&name, &format!("{block}\n{NODE}")).unwrap_or_else(|error| panic!("{error}"));
            }
        }
    }
    assert!(whole > 0);
}
