# A runner node on NixOS: what `narc node install` sets up elsewhere.
{
  config,
  lib,
  pkgs,
  ...
}:

let
  inherit (lib) mkIf mkOption types;
  cfg = config.services.narc.node;
  nomad = config.services.nomad;
  hasQemu = builtins.elem "qemu" cfg.drivers;
  hasPodman = builtins.elem "podman" cfg.drivers;
  commas = builtins.concatStringsSep ",";

  # narc itself checks the settings and fills in the rule and network files, so a mistake fails the build.
  arguments = lib.escapeShellArgs [
    "--allow=${commas cfg.allow}"
    "--cluster=${commas (if cfg.cluster == null then [ ] else cfg.cluster)}"
    "--dns=${commas cfg.dns}"
    "--labels=${commas cfg.labels}"
    "--subnet=${cfg.subnet}"
    "--cache=${cfg.cache}"
    (if cfg.router then "--router" else "--no-router")
  ];
  files = pkgs.runCommand "narc-node-files" { } ''
    ${cfg.package}/bin/narc node install --render "$out" ${arguments}
  '';
  loadRules = "${pkgs.nftables}/bin/nft -f ${files}/narc.nft";

  forwards = builtins.any (name: builtins.elem (config.boot.kernel.sysctl.${name} or null) [ true 1 "1" ]) [
    "net.ipv4.ip_forward"
    "net.ipv4.conf.all.forwarding"
  ];

  # NixOS numbers a system user from 400 to 999 at activation, unless the configuration gives the number.
  uid = config.users.users.narc.uid or null;
  otherUids =
    if uid == null then "0-399,1000-65533" else "0-${toString (uid - 1)},${toString (uid + 1)}-65533";

  strings =
    default: description:
    mkOption {
      inherit default description;
      type = types.nonEmptyListOf types.str;
    };
in
{
  options.services.narc.node = {
    enable = lib.mkEnableOption "narc's CI runners on this Nomad client";

    package = mkOption {
      type = types.package;
      default = pkgs.callPackage ./package.nix { };
      defaultText = "the flake's narc, built from this system's nixpkgs";
      description = "The narc package.";
    };

    cluster = mkOption {
      # A list with no default would be taken for empty.
      type = types.nullOr (types.listOf types.str);
      default = null;
      example = [ "203.0.113.0/28" ];
      description = "The public addresses and ranges of all your nodes, to close to runners. If there are none, `[ ]`.";
    };

    allow = mkOption {
      type = types.listOf types.str;
      default = [ ];
      example = [ "10.0.0.5:3000" ];
      description = "Addresses or ranges, with optional ports, that runners may reach besides the internet.";
    };

    dns = strings [ "1.1.1.1" "8.8.8.8" ] "The runners' DNS servers.";

    labels = strings [ "*" ] "Take only runners whose labels are all among these. `*` takes any.";

    drivers = mkOption {
      type = types.nonEmptyListOf (types.enum [ "qemu" "podman" ]);
      default = [ "qemu" ];
      description = "The kinds of runner to set up for.";
    };

    subnet = mkOption {
      type = types.str;
      default = "10.231.64.0/20";
      description = "The runners' addresses.";
    };

    cache = mkOption {
      type = types.str;
      default = "/var/lib/narc/images";
      description = "The VM image cache.";
    };

    router = mkOption {
      type = types.bool;
      default = forwards;
      defaultText = "whether `boot.kernel.sysctl` turns on IPv4 forwarding";
      description = "Whether the node forwards between other networks than its bridges.";
    };

    restrictRawExec = mkOption {
      type = types.bool;
      default = true;
      description = "Keep Nomad's raw_exec driver from root and ordinary users. Turn it off if other jobs need that.";
    };
  };

  config = mkIf cfg.enable {
    assertions = [
      {
        assertion = nomad.enable && !nomad.dropPrivileges;
        message = ''
          narc's runners need a Nomad client that runs as root, to make their networks and change user.
          Set services.nomad.enable = true and services.nomad.dropPrivileges = false.
        '';
      }
      {
        assertion = cfg.cluster != null;
        message = "Set services.narc.node.cluster to your nodes' public addresses, or to [ ] if they have none.";
      }
    ];

    environment.systemPackages = [ cfg.package ];

    users.groups.narc = { };
    users.users.narc = {
      isSystemUser = true;
      group = "narc";
      extraGroups = lib.optional hasQemu "kvm";
    };

    systemd.tmpfiles.rules = [
      "L+ ${nomad.settings.client.cni_config_dir or "/opt/cni/config"}/narc.conflist - - - - ${files}/narc.conflist"
    ]
    ++ lib.optional hasQemu "d ${cfg.cache} 0755 narc narc -";

    # A unit of its own serves both firewalls. networking.nftables.ruleset would make NixOS flush Docker's rules.
    systemd.services.narc-firewall = {
      description = "Firewall for narc's runners";
      wantedBy = [ "multi-user.target" "nomad.service" "nftables.service" ];
      before = [ "nomad.service" ];
      # The nftables unit may flush all rules whenever it starts or reloads.
      after = [ "nftables.service" ];
      partOf = [ "nftables.service" ];
      unitConfig.ReloadPropagatedFrom = [ "nftables.service" ];
      reloadIfChanged = true;
      serviceConfig = {
        Type = "oneshot";
        RemainAfterExit = true;
        ExecStart = loadRules;
        ExecReload = loadRules;
      };
    };

    # Leave the bridge to narc's rules, which come first and refuse all that is not allowed.
    networking.firewall.trustedInterfaces = [ "narc0" ];
    networking.firewall.extraForwardRules = mkIf config.networking.nftables.enable ''iifname "narc0" accept'';

    virtualisation.podman.enable = mkIf hasPodman true;

    services.nomad = {
      extraPackages = lib.optional hasQemu pkgs.qemu_kvm;
      extraSettingsPlugins = lib.optional hasPodman pkgs.nomad-driver-podman;
      settings.client = {
        enabled = lib.mkDefault true;
        cni_path = lib.mkDefault "/opt/cni/bin:${pkgs.cni-plugins}/bin";
        meta = {
          # Not a store path, which would restart Nomad for every new narc.
          narc_bin = "/run/current-system/sw/bin/narc";
          narc_cache = cfg.cache;
          narc_dns = commas cfg.dns;
          narc_labels = commas cfg.labels;
        };
      };
      settings.plugin = {
        raw_exec.config = {
          enabled = true;
          denied_host_uids = mkIf cfg.restrictRawExec (lib.mkDefault otherUids);
        };
        qemu = mkIf hasQemu { config.image_paths = [ cfg.cache ]; };
        # Without the list, Nomad's JSON parser reads the nested keys as more labels of the plugin block.
        nomad-driver-podman = mkIf hasPodman { config.volumes = lib.mkDefault [ { enabled = false; } ]; };
      };
    };
  };
}
