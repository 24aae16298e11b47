{
  description = "A fresh machine on Nomad for every GitHub Actions or Gitea Actions job";

  inputs.nixpkgs.url = "github:NixOS/nixpkgs/nixos-unstable";

  outputs =
    { self, nixpkgs }:
    {
      packages = nixpkgs.lib.genAttrs [ "x86_64-linux" "aarch64-linux" ] (system: rec {
        narc = nixpkgs.legacyPackages.${system}.callPackage ./nixos/package.nix { };
        default = narc;
      });

      nixosModules.node = ./nixos/node.nix;
    };
}
